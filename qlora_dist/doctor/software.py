"""The installed libraries against the ones that this release asks for."""

import platform
from importlib import metadata

from packaging.requirements import Requirement

from qlora_dist.doctor.findings import Finding

_SHOWN = ("qlora-dist", "torch", "transformers", "peft", "trl", "accelerate", "bitsandbytes", "deepspeed")


def installed_versions() -> dict[str, str]:
    names = (*_SHOWN, "datasets", "tokenizers")
    return {"python": platform.python_version()} | {name: _version(name) or "missing" for name in names}


def check_versions() -> list[Finding]:
    listed = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    findings = [Finding("versions", "ok", listed)]
    if not _version("qlora-dist"):
        message = "qlora-dist runs without being installed, so its requirements are unknown."
        return [*findings, Finding("versions", "warning", message, "Run `pip install -e .` in its folder.")]
    for wanted in map(Requirement, metadata.requires("qlora-dist") or []):
        is_needed = wanted.marker is None or wanted.marker.evaluate({"extra": ""})
        is_for_zero = wanted.marker is not None and wanted.marker.evaluate({"extra": "deepspeed"})
        version = _version(wanted.name)
        is_right = version is not None and wanted.specifier.contains(version, prereleases=True)
        if is_right or not (is_needed or is_for_zero):
            continue
        wish = f"{wanted.name}{wanted.specifier}"
        message = (
            f"{wanted.name} is {version or 'missing'}; {'training' if is_needed else 'ZeRO'} needs {wish}."
        )
        findings.append(
            Finding("versions", "error" if is_needed else "warning", message, f"pip install '{wish}'")
        )
    return findings


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
