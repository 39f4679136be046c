"""A PyPI, an npm registry and a git host, as files for the lab's web server."""

import json
import shutil
import sys
import zipfile

from tests.lab.asking import clean_environment
from tests.lab.vm import COUNTERPARTS
from tests.lab.world import sh

NAMES = ("pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "github.com")


def _write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def publish_wheel(folder, name, modules=1, requires=()):
    wheel = f"{name}-1.0-py3-none-any.whl"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    with zipfile.ZipFile(folder / wheel, "w") as archive:
        for number in range(modules):
            archive.writestr(f"{name}/part{number}.py", f"NUMBER = {number}\n")
        for file, text in {
            "METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"{name}-1.0.dist-info/{file}", text)
    _write(folder / "simple" / name / "index.html", f'<a href="https://files.pythonhosted.org/{wheel}">{wheel}</a>')


def publish_npm_package(folder, name, modules=1, requires=()):
    manifest = {"name": name, "version": "1.0.0", "dependencies": dict.fromkeys(requires, "1.0.0")}
    _write(folder / "package/package.json", json.dumps(manifest))
    for number in range(modules):
        _write(folder / f"package/part{number}.js", f"module.exports = {number};\n")
    shutil.make_archive(folder / name, "gztar", folder, "package")
    shutil.rmtree(folder / "package")
    release = manifest | {"dist": {"tarball": f"https://registry.npmjs.org/{name}.tar.gz"}}
    _write(folder / name, json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": release}}))


def publish_repository(folder, name, files=1):
    for number in range(files):
        _write(folder / f"source/{number // 100}/part{number}.txt", f"{number}\n")
    sh(
        "git init -q && git add . && git -c user.name=lab -c user.email=lab@example.com commit -qm first && "
        f"git clone -q --bare . ../{name}.git && cd ../{name}.git && git repack -qad && git update-server-info",
        cwd=folder / "source",
    )
    shutil.rmtree(folder / "source")


def tool_environment(site, home):
    trust = dict.fromkeys(("PIP_CERT", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE"), site.certificate)
    return clean_environment(HOME=home, PIP_CONFIG_FILE="/dev/null", **trust)


PIP = f"{sys.executable} -m pip install -q --retries 0 --no-cache-dir --disable-pip-version-check --target packages"
NPM = (
    f"{COUNTERPARTS}/node {COUNTERPARTS}/npm install --registry https://registry.npmjs.org --prefix . "
    "--no-audit --no-update-notifier --fetch-retries 0"
)
