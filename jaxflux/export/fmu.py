"""A Functional Mock-up Unit (FMI 2.0): the C code behind the interface that simulators share."""

import io
import math
import tempfile
import uuid
import warnings
import zipfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from ..arrays import Tree
from ..paths import PathLike
from .c import MAX_STACK, Source
from .compiler import HOST, compile_for, find_compiler_for
from .names import check_distinct, function_name, output_path, printable, write_file
from .ports import Given, Port, ports_of
from .tracing.program import Program, total_size
from .tracing.stepping import Step, step_form

_add = ElementTree.SubElement


def _description(
    name: str, guid: str, inputs: list[Port], outputs: list[Port], steps: bool, sample_time: float | None
) -> bytes:
    root = ElementTree.Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=name,
        guid=guid,
        generationTool="jaxflux",
        variableNamingConvention="flat",
        numberOfEventIndicators="0",
    )
    for interface in ["CoSimulation"] if steps else ["ModelExchange", "CoSimulation"]:
        element = _add(root, interface, modelIdentifier=name, canGetAndSetFMUstate="true")
        element.set("canNotUseMemoryManagementFunctions", "true")
        if interface == "CoSimulation" and (sample_time or not steps):
            element.set("canHandleVariableCommunicationStepSize", "true")
        _add(_add(element, "SourceFiles"), "File", name=f"{name}.c")
    if units := sorted({printable(port.column.unit) for port in inputs + outputs if port.column.unit}):
        _add(root, "UnitDefinitions").extend(ElementTree.Element("Unit", name=unit) for unit in units)
    if sample_time is not None:
        _add(root, "DefaultExperiment", stepSize=repr(float(sample_time)))
    variables = _add(root, "ModelVariables")
    for reference, port in enumerate(inputs + outputs):
        _add_variable(variables, port, reference, is_input=reference < len(inputs))
    structure = _add(root, "ModelStructure")
    for section in (_add(structure, "Outputs"), _add(structure, "InitialUnknowns")):
        for position in range(len(outputs)):
            _add(section, "Unknown", index=str(len(inputs) + position + 1))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True)


def _add_variable(variables: ElementTree.Element, port: Port, reference: int, is_input: bool) -> None:
    column, causality = port.column, "input" if is_input else "output"
    variable = _add(
        variables, "ScalarVariable", name=port.name, valueReference=str(reference), causality=causality
    )
    if column.categories is not None:
        variable.set("description", printable(port.note))
    # An output has no limits, as a simulator may stop when one is passed.
    numbers = {"start": column.start or 0, "min": column.low, "max": column.high} if is_input else {}
    real = _add(variable, "Real", {name: repr(value) for name, value in numbers.items() if value is not None})
    if column.unit:
        real.set("unit", printable(column.unit))


def to_fmu(
    model: Any,
    params: Tree,
    example: Any,
    path: PathLike,
    *,
    inputs: Given = None,
    outputs: Given = None,
    name: str | None = None,
    step: bool | None = None,
    sample_time: float | None = None,
    binary: bool = True,
    platforms: Sequence[str] = (),
    max_stack: int = MAX_STACK,
) -> Path:
    """Writes an FMU with C source and, unless `binary=False`, a library for this machine; gives the path.

    Each input and output value is a real variable, named by `inputs` and `outputs`, or as in the data, or
    else `x1`, `x2`, ... and `y1`, `y2`, ... The FMU serves Co-Simulation and Model Exchange. That of a
    recurrent model serves Co-Simulation, unless `step=False`, and takes one time step in each `sample_time`
    seconds. Given a `sample_time`, a causal convolution or a model of a window of past inputs steps too.
    `platforms` adds libraries for "win64", "linux64", "darwin64" or "aarch64-darwin", and needs
    `jaxflux[cross]`. `name` and `max_stack` are those of `to_c`.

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
    if sample_time is not None and step is False:
        raise ValueError("with step=False the FMU takes a whole sequence at once, and so has no sample_time")
    platforms = list(
        dict.fromkeys([HOST] * binary + ([platforms] if isinstance(platforms, str) else list(platforms)))
    )
    for platform in platforms:
        find_compiler_for(platform)
    program = Program(model, params, example)
    stepped = step_form(program, True if sample_time else step, "sample_time" if sample_time else "step")
    if stepped and not sample_time:
        warnings.warn(
            "without sample_time=, this FMU takes a time step for each communication step, so the "
            "simulator's must be just that of the training data",
            stacklevel=2,
        )
    form = stepped or Step(*program.graph)
    # A simulator would feed its own time into a port of that name.
    ports = ports_of(program, form, inputs, outputs, reserved=["time"])
    check_distinct([port.name for port in ports[0] + ports[1]])

    # A solver finds slopes from differences so small that float32 would give it zeros.
    source = Source(f"{name}_net", program.real if stepped else np.dtype(float), max_stack)
    (source.add_step if stepped else source.add_whole)(form)
    network = source.code()
    guid = f"{{{uuid.uuid5(uuid.NAMESPACE_OID, repr((network, ports, sample_time)))}}}"
    settings = {
        "GUID": f'"{guid}"',
        "REAL": source.real,
        "INPUTS": len(ports[0]),
        "OUTPUTS": len(ports[1]),
        "STARTS": f"{{{', '.join(repr(port.column.start or 0) for port in ports[0])}}}",
        "STATES": total_size(form.state),
        "SAMPLE_TIME": repr(float(sample_time or 0)),
        "COMPUTE": f"{name}_net",
        "RESET": f"{name}_net_reset",
        "STEP": f"{name}_net_step",
    }
    definitions = "".join(f"#define FMU_{setting} {value}\n" for setting, value in settings.items())
    prefix = f"#ifndef FMI2_OVERRIDE_FUNCTION_PREFIX\n#define FMI2_FUNCTION_PREFIX {name}_\n#endif\n"
    wrapper = resources.files(__package__).joinpath("fmu_wrapper.c").read_text(encoding="utf-8")
    code = "\n".join([network, definitions, prefix, wrapper])

    content = io.BytesIO()
    with (
        zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        archive.writestr("modelDescription.xml", _description(name, guid, *ports, bool(stepped), sample_time))
        archive.writestr(f"sources/{name}.c", code)
        flags = "-O3", "-fvisibility=hidden", "-DFMI2_OVERRIDE_FUNCTION_PREFIX"
        for platform in platforms:
            library = compile_for(platform, write_file(Path(folder) / f"{name}.c", code), flags)
            archive.writestr(f"binaries/{platform}/{name}{library.suffix}", library.read_bytes())
    return write_file(path, content.getvalue())
