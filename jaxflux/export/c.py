"""C99 that needs only `math.h`."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Tree
from ..paths import PathLike
from .graph.nodes import ExportError, Kind, Node
from .loops.elements import LARGE
from .loops.function import Function
from .loops.listing import Language, layout, plain_text
from .names import function_name, output_path, printable, write_file
from .ports import Port, identifiers, landmarks, listings
from .tracing.program import Program, total_size
from .tracing.stepping import Step, step_form

# Half of the usual stack of a program's main thread on Linux and macOS.
MAX_STACK = 4 * 2**20

_KEYWORDS = """
auto break case char const continue default do double else enum extern float for goto if inline int long
register restrict return short signed sizeof static struct switch typedef union unsigned void volatile while
asm typeof bool true false alignas alignof constexpr nullptr static_assert thread_local main linux unix"""
_MATHS = """
acos asin atan atan2 cos sin tan acosh asinh atanh cosh sinh tanh exp exp2 exp10 expm1 frexp ilogb ldexp log
log10 log1p log2 logb modf scalb scalbn scalbln cbrt fabs hypot pow sqrt erf erfc gamma lgamma tgamma ceil
floor nearbyint rint lrint llrint round lround llround trunc fmod remainder remquo copysign nan nextafter
nexttoward fdim fmax fmin fma j0 j1 jn y0 y1 yn drem finite significand isnan isinf cabs carg cimag creal
conj cproj cexp clog cpow csqrt csin ccos ctan csinh ccosh ctanh casin cacos catan casinh cacosh catanh"""
_LIBRARY = """
math fpclassify isfinite isnormal signbit signgam float_t double_t NAN INFINITY HUGE_VAL abort abs labs llabs
div exit free malloc calloc realloc rand srand random system getenv qsort bsearch atoi atol atof time clock
signal raise remove rename assert errno stdin stdout stderr printf fprintf sprintf snprintf scanf fscanf
sscanf puts fputs putc fputc putchar gets getc getchar fopen fclose fread fwrite memchr memcmp memcpy memmove
memset strcat strchr strcmp strcpy strlen strncmp strncpy strstr isalnum isalpha isdigit islower isupper
isspace tolower toupper index read write open close select link sleep stdio stdlib string stddef stdint"""
RESERVED = {
    *_KEYWORDS.split(),
    *_LIBRARY.split(),
    *(f + end for f in _MATHS.split() for end in ("", "f", "l")),
}

# Each helper's result and arguments, and its body. Like JAX's, the maximum and minimum pass on a NaN.
_HELPERS = {
    "max": ("{T}", "ab", "{T} most = a > b ? a : b; return a != a ? a : most"),
    "min": ("{T}", "ab", "{T} least = a < b ? a : b; return a != a ? a : least"),
    "sign": ("{T}", "a", "return a > 0 ? 1 : a < 0 ? -1 : a"),
    "sigmoid": ("{T}", "a", "return a < 0 ? exp{f}(a) / (1 + exp{f}(a)) : 1 / (1 + exp{f}(-a))"),
    "to_int": ("int", "a", "return a > -0x1p31{f} ? (a < 0x1p31{f} ? (int)a : 2147483647) : -2147483647 - 1"),
    "max_int": ("int", "ab", "return a > b ? a : b"),
    "min_int": ("int", "ab", "return a < b ? a : b"),
    "abs_int": ("int", "a", "return a < 0 ? -a : a"),
    "sign_int": ("int", "a", "return (a > 0) - (a < 0)"),
    "quotient_int": ("int", "ab", "return a / b"),
}

# Goes before a function with much to compute. Every copy does the same arithmetic in the same order.
_WIDE_VECTORS = """\
/* Where gcc can, it adds copies for wider vectors, and the processor picks one at start-up. */
#if __GNUC__ >= 8 && __x86_64__ && __GLIBC__ && !defined(__AVX2__) && !defined(JAXFLUX_PLAIN)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
"""


class C(Language):
    end, scope, terminator, first_index = "}", "{", ";", 0

    def type(self, kind: Kind) -> str:
        return "int" if kind != "float" else "float" if self.real == np.float32 else "double"

    @property
    def _suffix(self) -> str:
        return "f" if self.real == np.float32 else ""

    def loop(self, variable: str, count: int) -> str:
        return f"for (int {variable} = 0; {variable} < {count}; {variable}++) {{"

    def declare(self, name: str, kind: Kind, size: int) -> str:
        return f"{self.type(kind)} {name}[{size}];"

    def comment(self, text: str) -> str:
        return f"/* {plain_text(text)} */"

    def unread(self, name: str) -> list[str]:
        return [f"(void){name};"]

    def literal(self, value: Any, kind: Kind) -> str:
        if kind != "float":
            if not -(2**31) <= int(value) < 2**31:
                raise ExportError(f"the integer {value} doesn't fit into C's int")
            return str(int(value))
        # NumPy prints the fewest digits that read back as the same bits.
        text = str(self.real.type(value))
        return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}.get(text, text + self._suffix)

    def call(self, function: str, kind: Kind, arguments: Sequence[str]) -> str:
        if function == "to_float":
            return f"({self.type('float')})({arguments[0]})"
        if function == "to_bool":
            return f"({arguments[0]} != 0)"
        function += "_int" * (kind == "int")
        if function not in _HELPERS:
            return f"{'fabs' if function == 'abs' else function}{self._suffix}({', '.join(arguments)})"
        result, names, body = _HELPERS[function]
        signature = (
            f"{result} {self.name}_{function}({', '.join(f'{self.type(kind)} {name}' for name in names)})"
        )
        definition = f"static inline {signature} {{{{ {body}; }}}}"
        self.helpers[function] = definition.format(T=self.type(kind), f=self._suffix)
        return f"{self.name}_{function}({', '.join(arguments)})"

    def preamble(self) -> list[str]:
        """The weights and helpers that the functions written so far use."""
        parts = []
        for (kind, _), (name, values, note) in self.weights.items():
            numbers = [self.literal(value, kind) + "," for value in values]
            rows = "".join(f"    {' '.join(numbers[i : i + 7])}\n" for i in range(0, len(numbers), 7))
            parts.append(
                f"{self.comment(note)}\nstatic const {self.type(kind)} {name}[{values.size}] = {{\n{rows}}};"
            )
        return [*parts, *(["\n".join(self.helpers.values())] if self.helpers else [])]


def _in_comment(text: str) -> str:
    """With nothing that could end the comment, start another, or join lines."""
    return re.sub(r"\*(?=/)|(?<=/)\*|\\|\?(?=\?)", "_", printable(text))


class Source:
    """A C file and its header, to which functions are added one by one."""

    def __init__(self, name: str, real: np.dtype, max_stack: int) -> None:
        self._language, self._name, self._max_stack = C(name, real), name, max_stack
        self.real = self._language.type("float")
        self._definitions: list[str] = []
        self._declarations: list[str] = []

    def add_whole(self, form: Step) -> None:
        self._sizes(INPUT_SIZE=form.inputs, OUTPUT_SIZE=form.outputs)
        self._add_form("", f"const {self.real} *x, {self.real} *y", "Computes one sample.", form, ["x", "y"])

    def add_step(self, step: Step) -> None:
        self._sizes(STATE_SIZE=step.state, STEP_INPUT_SIZE=step.inputs, STEP_OUTPUT_SIZE=step.outputs)
        note = f"Starts a sequence. state has room for {self._name.upper()}_STATE_SIZE values."
        self._add("_reset", f"{self.real} *state", [note], Function(self._language).write_reset(step))
        arguments = f"{self.real} *state, const {self.real} *x, {self.real} *y"
        self._add_form(
            "_step", arguments, "Computes one time step, and updates state.", step, ["state", "x", "y"]
        )

    def add_ports(self, role: str, ports: Sequence[Port]) -> None:
        """A name for each place in `x` or `y`, where the data had names."""
        if marks := landmarks(ports):
            prefix = f"{self._name}_{role.replace(' ', '_')}"
            names = identifiers(list(marks.values()), role[0], ["size"])
            self._declarations.append(
                "\n".join(
                    f"#define {prefix.upper()}_{name.upper()} {place} /* {_in_comment(port.caption)} */"
                    for name, (place, port) in zip(names, marks.items())
                )
            )

    def _sizes(self, **groups: Sequence[Node]) -> None:
        lines = [
            f"#define {self._name.upper()}_{macro} {total_size(nodes)}" for macro, nodes in groups.items()
        ]
        self._declarations.append("\n".join(lines))

    def _add_form(self, suffix: str, arguments: str, purpose: str, form: Step, arrays: list[str]) -> None:
        function = Function(self._language)
        lines = function.write(form, arrays)
        stack = sum(size for _, size in function.listing.local_sizes) * self._language.real.itemsize
        if stack > self._max_stack:
            raise ExportError(
                f"the C code would need {stack:,} bytes of stack, and max_stack is {self._max_stack:,}. "
                "Raise max_stack, and call the code from a thread with a stack of that size"
            )
        notes = [purpose, f"x: {layout(form.inputs)}.", f"y: {layout(form.outputs)}."]
        self._add(suffix, arguments, [*notes, f"Its arrays take at most {stack} bytes of stack."], lines)
        if function.listing.work >= LARGE:
            self._definitions[-1] = _WIDE_VECTORS + self._definitions[-1]

    def _add(self, suffix: str, arguments: str, notes: list[str], lines: list[str]) -> None:
        signature = f"void {self._name}{suffix}({arguments})"
        self._declarations.append("/* " + "\n   ".join(notes) + f" */\n{signature};")
        self._definitions.append("\n".join([signature, "{", *lines, "}"]))

    def code(self) -> str:
        opening = "/* A neural network, written by jaxflux. */\n#include <math.h>"
        return "\n\n".join([opening, *self._language.preamble(), *self._definitions]) + "\n"

    def header(self) -> str:
        guard = f"JAXFLUX_{self._name}_H"
        opening = f"""\
            /* A neural network, written by jaxflux. It uses no heap and no variable outside its functions.
               Arrays are flat, in row-major order, and must not overlap. */
            #ifndef {guard}
            #define {guard}

            #ifdef __cplusplus
            extern "C" {{
            #endif"""
        closing = "#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
        return "\n\n".join([textwrap.dedent(opening), *self._declarations, closing])


def to_c(
    model: Any,
    params: Tree,
    example: Any,
    path: PathLike,
    *,
    name: str | None = None,
    step: bool | None = None,
    max_stack: int = MAX_STACK,
) -> Path:
    """Writes `net.c` and `net.h`, with `void net(const float *x, float *y)` for one sample; gives the path.

    `example` is a batch, and fixes the shapes. `x` and `y` are flat, in row-major order, with several inputs
    or outputs one after another. The function takes the file's name, or `name`. A recurrent or causal model
    also gets `net_reset(state)` and `net_step(state, x, y)`; `step=True` insists on them, if need be over a
    window of past inputs, and `step=False` leaves them out. A model that needs more than `max_stack` bytes of
    stack is refused.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 3, jf.tanh), jf.Dense(3, 2), jf.softmax)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = jf.export.to_c(model, model.init(0), np.zeros((1, 2)), f"{folder}/net.c")
    ...     "void net(const float *x, float *y);" in path.with_suffix(".h").read_text()
    True
    """
    path = output_path(path, ".c")
    name = function_name(path, name, "C", RESERVED)
    program = Program(model, params, example)
    source = Source(name, program.real, max_stack)
    source.add_whole(Step(*program.graph))
    if stepped := step_form(program, step, optional=True):
        source.add_step(stepped)
    for role, ports in listings(program, stepped).items():
        source.add_ports(role, ports)
    code = source.code()
    write_file(path.with_suffix(".h"), source.header())
    return write_file(path, code)
