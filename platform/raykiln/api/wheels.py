"""Make a wheel of a package as this process runs it, with no network and no build tools."""

import base64
import csv
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from email import message_from_string
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

_ANY_PLATFORM = "py3-none-any"


def write_wheel(
    folder: Path, name: str, files: Mapping[str, bytes], installed: Distribution | None, needs: Iterable[Requirement]
) -> Path:
    """Its version's local label is a digest, as MLflow reuses an environment whose requirements read the same."""
    stem = canonicalize_name(name).replace("-", "_")
    fields = [f"Requires-Dist: {each}" for each in sorted(map(str, needs))]
    if installed:
        fields += [f"Requires-Python: {each}" for each in installed.metadata.get_all("Requires-Python", [])]
    entry_points = (installed and installed.read_text("entry_points.txt")) or ""
    digest = hashlib.sha256(json.dumps([_record(files), fields, entry_points]).encode()).hexdigest()
    version = Version(f"{Version(installed.version).public if installed else 0}+h{digest[:12]}")
    tags = message_from_string((installed and installed.read_text("WHEEL")) or "").get_all("Tag") or [_ANY_PLATFORM]
    about = {
        "METADATA": ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields],
        "WHEEL": ["Wheel-Version: 1.0", "Generator: raykiln", "Root-Is-Purelib: true", *(f"Tag: {t}" for t in tags)],
        "entry_points.txt": entry_points.splitlines(),
    }
    info = f"{stem}-{version}.dist-info"
    files = {**files, **{f"{info}/{file}": "\n".join([*lines, ""]).encode() for file, lines in about.items()}}
    record = f"{_record(files)}{info}/RECORD,,\n".encode()
    tag = "-".join(".".join(sorted(set(parts))) for parts in zip(*(each.split("-") for each in tags), strict=True))
    path = folder / f"{stem}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in {**files, f"{info}/RECORD": record}.items():
            wheel.writestr(zipfile.ZipInfo(file), content, zipfile.ZIP_DEFLATED)
    return path


def installed_files(package: Distribution) -> dict[str, bytes] | None:
    """What pip put into site-packages for it. None if its code is elsewhere, as after `pip install -e`."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable") or not package.read_text("RECORD"):
        return None
    own = (each for each in package.files or () if not re.fullmatch(r"\.\.|.*\.dist-info", each.parts[0]))
    return {str(each): each.read_binary() for each in own if "__pycache__" not in each.parts}


def _record(files: Mapping[str, bytes]) -> str:
    text = io.StringIO()
    for name, content in sorted(files.items()):
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        csv.writer(text, lineterminator="\n").writerow([name, f"sha256={digest}", len(content)])
    return text.getvalue()
