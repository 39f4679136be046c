"""Copying the CNI plugin to the node with all that it runs on, as a node need have no Python, shell or C library."""

import hashlib
import json
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from quotad.errors import Refused

NAME = "quotad"
_FLAGS = ("-I", "-S", "-B", "-X", "utf8")
_PACKAGES = Path(__file__).parents[2]
_START = (
    # Without ssl, which http.client can do without, OpenSSL need not go along.
    "import sys; sys.modules['ssl'] = None; "
    # The standard library has lazy imports, which the copy would otherwise lack.
    "sys.set_lazy_imports_filter(lambda *_: False); "
    "from quotad.kubernetes.cni_plugin import json, main"
)
_LIST_MODULES = (
    f"import sys; sys.path.append(sys.argv[1]); {_START}; print(json.dumps("
    "[path for each in list(sys.modules.values()) if getattr(each, '__file__', None) "
    "for path in (each.__file__, each.__spec__.cached)]))"
)


def _output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _files() -> dict[str, Path]:
    """By its place in the copy."""
    python, standard = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    if (busybox := shutil.which("busybox")) is None:
        raise Refused("the CNI plugin needs a static busybox; apt-get install busybox-static")
    files = {"python3": python, "busybox": Path(busybox)}
    for module in map(Path, filter(None, json.loads(_output(python, *_FLAGS, "-c", _LIST_MODULES, _PACKAGES)))):
        place = module.relative_to(standard if module.is_relative_to(standard) else _PACKAGES)
        files |= {f"lib/{standard.name}/{place}": module} if module.exists() else {}
    linked = _output("ldd", python, *(path for path in files.values() if path.suffix == ".so"))
    for name, path in re.findall(r"^\t(?:(\S+) => )?(/\S+) \(", linked, re.MULTILINE):
        files[f"lib/{name}" if name else "ld.so"] = Path(path)
    return files


def install(bin_dir: Path) -> None:
    """The plugin is swapped by a rename, so a pod that starts meanwhile gets the old one or the new."""
    files = _files()
    versions = [(place, path.stat().st_size, path.stat().st_mtime) for place, path in sorted(files.items())]
    home = bin_dir / f"{NAME}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:12]}"
    staging = bin_dir / f"{NAME}-staging"
    if not home.exists():
        shutil.rmtree(staging, ignore_errors=True)
        for place, path in files.items():
            (staging / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, staging / place)
        _output("sync", "--file-system", staging)
        staging.rename(home)
    command = [home / "ld.so", "--library-path", home / "lib", home / "python3", *_FLAGS, "-c", f"{_START}; main()"]
    script = home / "plugin"
    script.write_text(f"#!{home}/busybox sh\nexec {shlex.join(map(str, command))}\n")
    script.chmod(0o755)
    # Every pod on the node runs it, so a power cut must not leave it empty.
    _output("sync", script)
    script.replace(bin_dir / NAME)
    _remove_copies(bin_dir, keep=home)


def _remove_copies(bin_dir: Path, keep: Path | None = None) -> None:
    for folder in bin_dir.glob(f"{NAME}-*/"):
        if folder != keep:
            shutil.rmtree(folder)


def remove(bin_dir: Path) -> None:
    (bin_dir / NAME).unlink(missing_ok=True)
    _remove_copies(bin_dir)
