"""This module makes the suite's container images, so that nothing is pulled."""

import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support.backends import CC, ROOT, build_fake

TENANT, PLUGIN = "localhost/tenant:1", "localhost/overspill:0.1.0"
FAULTS = Path("/var/lib/faults")
BORROWED = sorted({"/usr", sys.base_prefix, sys.prefix, str(ROOT), str(FAULTS)})
"""The plugin's image lacks these folders, and must mount them from the host."""

_OLD_LIBRARIES = ("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libpthread.so.0")


def archives(folder):
    """Return the archives for `ctr images import`."""
    sysroot = Path(os.environ["CLUSTER_TOOLS"], "x86_64-conda-linux-gnu/sysroot")
    libraries = [f"{sysroot}/usr/lib64", f"{sysroot}/lib64"]
    old = [f"--sysroot={sysroot}", *(f"-{kind}{path}" for path in libraries for kind in "BL")]
    old += ["-pthread", "-Wl,--no-as-needed", "-ldl"]
    subprocess.run(
        [*CC, *old, Path(__file__).with_name("tenant.c"), "-o", folder / "t"], check=True
    )
    files = {f"lib64/{name}": (sysroot / "lib64" / name).read_bytes() for name in _OLD_LIBRARIES}
    files["tenant"] = (folder / "t").read_bytes()
    settings = {"Entrypoint": ["/tenant"], "Cmd": ["0", "stay"], "Env": ["LD_BIND_NOW=1"]}
    yield _archive(TENANT, files, settings)

    script = f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/support/plugin_on_the_fake.py" "$@"'
    files = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    files["app/overspill"] = script.encode()
    files["app/libcuda.so.1"] = Path(build_fake(folder / "libcuda.so.1", *old)).read_bytes()
    variables = ["PATH=/app", "LD_LIBRARY_PATH=/app", f"FAULTS={FAULTS}"]
    yield _archive(PLUGIN, files, {"Entrypoint": ["overspill"], "Env": variables})


def _archive(name, files, settings):
    layer = _tar(files)
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    config = {"architecture": "amd64", "os": "linux", "config": settings, "rootfs": layers}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    texts = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    return _tar({"layer.tar": layer} | {name: text.encode() for name, text in texts.items()})


def _tar(files):
    """Bytes are a file, and a string is a link's target."""
    with tarfile.open(fileobj=(result := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.mode, entry.size = 0o755, len(content)
            tar.addfile(entry, io.BytesIO(content))
    return result.getvalue()
