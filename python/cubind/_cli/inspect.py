"""`cubind inspect`: a kernel's resources and artifacts."""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from cubind import Binary, InvalidArgument, Module
from cubind._cli.output import console, resources_table
from cubind._target import assume_a_card


class Artifact(enum.StrEnum):
    RESOURCES = "resources"
    LOG = "log"
    PTX = "ptx"
    SASS = "sass"
    CUBIN = "cubin"
    IR = "ir"


def inspect(
    file: Annotated[Path, typer.Argument(help="CUDA C++ source, or a .ptx or .cubin file.")],
    kernel: Annotated[str, typer.Argument(help="Its name, with any template arguments: 'scale<float>'.")],
    show: Annotated[
        list[Artifact] | None,
        typer.Option("--show", "-s", case_sensitive=False, help="What to print. Default: resources and log."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the one artifact of --show to this file.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="Default: CUBIND_ARCH, else the card's, else sm_90a.")] = None,
    include: Annotated[list[Path] | None, typer.Option("--include", "-I", help="A folder of headers.")] = None,
    define: Annotated[list[str] | None, typer.Option("--define", "-D", help="NAME or NAME=VALUE.")] = None,
    option: Annotated[list[str] | None, typer.Option(help="An option for NVRTC: --option=--use_fast_math.")] = None,
) -> None:
    """Compile a kernel and print its resources, log, PTX or SASS. Needs no GPU."""
    if output is not None and len(show or ()) != 1:
        raise InvalidArgument("--output takes one artifact; name it, as in --show cubin")
    if output is not None and output.exists() and file.exists() and output.samefile(file):
        raise InvalidArgument(f"--output {output} is the input; choose another file")
    if output is None and (raw := {Artifact.CUBIN, Artifact.IR}.intersection(show or ())):
        raise InvalidArgument(f"{min(raw)} is not text; write it to a file with --output")
    module = _load(file, include or [], define or [], option or [])
    if arch is None:
        assume_a_card()
    binary = module[kernel].compile(arch)
    if show and output is not None:
        contents = _contents(binary, show[0])
        output.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return
    for artifact in show or _default_artifacts(file):
        if artifact is Artifact.RESOURCES:
            console().print(resources_table([(binary.name, binary)]))
        else:
            sys.stdout.write(str(_contents(binary, artifact)).rstrip("\n") + "\n")


def _load(file: Path, include: list[Path], define: list[str], options: list[str]) -> Module:
    load_image = {".ptx": Module.from_ptx, ".cubin": Module.from_cubin}.get(file.suffix.lower())
    if load_image is None:
        defines = {name: value if equals else "1" for name, equals, value in (text.partition("=") for text in define)}
        return Module.from_file(file, include_dirs=include, defines=defines, options=options)
    if include or define or options:
        raise InvalidArgument(f"{file} is compiled already; --include, --define and --option are for CUDA C++")
    return load_image(file)


def _default_artifacts(file: Path) -> list[Artifact]:
    for_images = {".ptx": [Artifact.PTX], ".cubin": [Artifact.RESOURCES]}
    return for_images.get(file.suffix.lower(), [Artifact.RESOURCES, Artifact.LOG])


def _contents(binary: Binary, artifact: Artifact) -> str | bytes:
    value = getattr(binary, artifact.value)
    return value if isinstance(value, str | bytes) else f"{value}\n"
