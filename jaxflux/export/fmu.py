"""A Functional Mock-up Unit (FMI 2.0): the C code behind the interface that simulators share."""

import io
import math
import struct
import sys
import tempfile
import uuid
import zipfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ..arrays import Tree
from ..paths import PathLike
from .c import MAX_STACK, Source
from .compiler import LIBRARY_SUFFIX, compile_c, find_compiler
from .names import check_distinct, function_name, output_path, port_names, write_file
from .tracing.program import Program, total_size
from .tracing.stepping import Step, step_form

_PLATFORM = {"win32": "win"}.get(sys.platform, sys.platform) + str(8 * struct.calcsize("P"))


def _description(
    name: str, guid: str, inputs: list[str], outputs: list[str], recurrent: bool, sample_time: float | None
) -> bytes:
    add = ElementTree.SubElement
    root = ElementTree.Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=name,
        guid=guid,
        generationTool="jaxflux",
        variableNamingConvention="flat",
        numberOfEventIndicators="0",
    )
    for interface in ["CoSimulation"] if recurrent else ["ModelExchange", "CoSimulation"]:
        element = add(root, interface, modelIdentifier=name, canGetAndSetFMUstate="true")
        element.set("canNotUseMemoryManagementFunctions", "true")
        if not recurrent and interface == "CoSimulation":
            element.set("canHandleVariableCommunicationStepSize", "true")
        add(add(element, "SourceFiles"), "File", name=f"{name}.c")
    if sample_time is not None:
        add(root, "DefaultExperiment", stepSize=repr(float(sample_time)))
    variables = add(root, "ModelVariables")
    for reference, port in enumerate(inputs + outputs):
        causality, start = ("input", {"start": "0"}) if reference < len(inputs) else ("output", {})
        variable = add(
            variables, "ScalarVariable", name=port, valueReference=str(reference), causality=causality
        )
        add(variable, "Real", start)
    structure = add(root, "ModelStructure")
    for section in (add(structure, "Outputs"), add(structure, "InitialUnknowns")):
        for position in range(len(outputs)):
            add(section, "Unknown", index=str(len(inputs) + position + 1))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True)


def _binary(name: str, code: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = write_file(Path(folder) / f"{name}.c", code)
        return compile_c(path, ["-O3", "-fvisibility=hidden", "-DFMU_SHARED_LIBRARY"]).read_bytes()


def to_fmu(
    model: Any,
    params: Tree,
    example: Any,
    path: PathLike,
    *,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    name: str | None = None,
    step: bool | None = None,
    sample_time: float | None = None,
    binary: bool = True,
    max_stack: int = MAX_STACK,
) -> Path:
    """Writes an FMU with C source and, unless `binary=False`, a library for this machine; gives the path.

    Each input and output value is a real variable, named by `inputs` and `outputs`, or else `x1`, `x2`, ...
    and `y1`, `y2`, ... The FMU serves Co-Simulation and Model Exchange. That of a recurrent model serves
    Co-Simulation, with one time step for each communication step, unless `step=False`; `sample_time`
    tells simulators that step's length. `name` and `max_stack` are those of `to_c`.

    >>> import tempfile, zipfile
    >>> model = jf.Dense(2, 1)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = jf.export.to_fmu(model, model.init(0), np.zeros((1, 2)), f"{folder}/net.fmu", binary=False)
    ...     zipfile.Path(path, "sources/net.c").exists()
    True
    """
    path = output_path(path, ".fmu")
    name = function_name(path, name, "C")
    if sample_time is not None and not 0 < sample_time < math.inf:
        raise ValueError(f"sample_time must be a positive number of seconds, but is {sample_time!r}")
    if binary:
        find_compiler()
    program = Program(model, params, example)
    stepped = step_form(program, step)
    form = stepped or Step(*program.graph)
    inputs = port_names(inputs, total_size(form.inputs), "inputs", "x")
    outputs = port_names(outputs, total_size(form.outputs), "outputs", "y")
    check_distinct(inputs + outputs)

    source = Source(f"{name}_net", program.real, max_stack)
    (source.add_step if stepped else source.add_whole)(form)
    network = source.code()
    guid = f"{{{uuid.uuid5(uuid.NAMESPACE_OID, repr((network, inputs, outputs)))}}}"
    settings = {
        "PREFIX": f"{name}_",
        "GUID": f'"{guid}"',
        "REAL": source.real,
        "INPUTS": len(inputs),
        "OUTPUTS": len(outputs),
        "STATES": total_size(form.state),
        "COMPUTE": f"{name}_net",
        "RESET": f"{name}_net_reset",
        "STEP": f"{name}_net_step",
    }
    definitions = "".join(f"#define FMU_{setting} {value}\n" for setting, value in settings.items())
    wrapper = resources.files(__package__).joinpath("fmu_wrapper.c").read_text(encoding="utf-8")
    code = "\n".join([network, definitions, wrapper])

    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        description = _description(name, guid, inputs, outputs, bool(stepped), sample_time)
        archive.writestr("modelDescription.xml", description)
        archive.writestr(f"sources/{name}.c", code)
        if binary:
            archive.writestr(f"binaries/{_PLATFORM}/{name}{LIBRARY_SUFFIX}", _binary(name, code))
    return write_file(path, content.getvalue())
