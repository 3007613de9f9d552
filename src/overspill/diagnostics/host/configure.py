"""This module decides which memory mode suits a purpose, and plans the edits that set it.

Overspill owns only a marked block in each file. So applying twice changes nothing more, and undoing
keeps whatever was edited in between.
"""

import re
from pathlib import Path
from typing import NamedTuple

from overspill._base.errors import ArgumentError, UnsupportedError
from overspill.diagnostics.host import Purpose
from overspill.diagnostics.host.edits import FileEdit, read_text
from overspill.machine import coherency
from overspill.machine.facts import Facts

_BACKUP = ".overspill-backup"
# These names sort last, since later files win in all three folders.
_MODPROBE = "etc/modprobe.d/zz-overspill.conf"
_SYSCTL = "etc/sysctl.d/zz-overspill.conf"
_GRUB_DROP_IN, _GRUB = "etc/default/grub.d/zz-overspill.cfg", "etc/default/grub"
_BEGIN, _END = "# Begin: overspill configure", "# End: overspill configure"
_KEEP_OUT = "# Put your own lines outside this block."
_BLOCK = re.compile(rf"(?ms)^{_BEGIN}\r?\n.*?^{_END}\r?(?:\n|\Z)")
_MODE, _OLD_SWITCH = "NVreg_CoherentGPUMemoryMode", "NVreg_EnableUserNUMAManagement"
_ONLINE_MOVABLE = "memhp_default_state=online_movable"
_BALANCING = "kernel.numa_balancing = 0"
_GRUB_LINE = f'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {_ONLINE_MOVABLE}"'
_OUR_LINES = (_BEGIN, _KEEP_OUT, _BALANCING, _GRUB_LINE, _END)
_OUR_OPTIONS = re.compile(rf"options nvidia( {_MODE}=(driver|numa))?( {_OLD_SWITCH}=1)?")
_NO_MODE = (
    "No GPU here has memory that is coherent with the CPU's, so there is no memory mode to choose: "
    "the driver always owns GPU memory."
)
_ADVICE = {
    Purpose.KUBERNETES: "CDMM suits Kubernetes. In NUMA mode GPU memory counts as the node's RAM, "
    "so the scheduler overcommits, pod limits cover both, and pods can fill each other's GPUs.",
    Purpose.TRAINING: "CDMM suits training. Frameworks allocate GPU memory through CUDA and expect "
    "all of it, and in NUMA mode page cache from reading data can take it. Automatic NUMA "
    "balancing goes off, since it unmaps the pages of running jobs to sample them.",
    Purpose.OS_MANAGED: "NUMA mode suits programs that let Linux manage GPU memory. Only there can "
    "memory from malloc migrate to the GPU, or numactl and mbind place it. Linux must bring that "
    "memory online as movable, and automatic NUMA balancing goes off.",
}


class ConfigurePlan(NamedTuple):
    advice: list[str]
    edits: list[FileEdit]  # Unlike `changes`, these include the backups.

    @property
    def changes(self) -> list[FileEdit]:
        return [e for e in self.edits if e.changes and not e.path.name.endswith(_BACKUP)]

    @property
    def next_steps(self) -> list[str]:
        steps = {
            "modprobe.d": "Rebuild the initramfs: update-initramfs -u, or dracut -f.",
            "default": "Rebuild the boot menu: update-grub, or grub2-mkconfig.",
        }
        touched = {part for edit in self.changes for part in edit.path.parts[-3:]}
        return [step for part, step in steps.items() if part in touched] + ["Reboot."]


def plan_for(purpose: Purpose, facts: Facts, root: Path) -> ConfigurePlan:
    coherent = coherency.any_coherent(facts)
    blocks = {} if purpose is Purpose.KUBERNETES else {_SYSCTL: _BALANCING}
    if coherent is False:
        if purpose is not Purpose.TRAINING:
            return ConfigurePlan([_NO_MODE], _edits(root, {}))
        balancing = "For training, automatic NUMA balancing goes off: it stalls running jobs."
        return ConfigurePlan([_NO_MODE, balancing, *_conflicts(root, blocks)], _edits(root, blocks))
    advice = [_ADVICE[purpose]]
    if coherent is None:
        advice.append("No GPU could be read. The mode matters only on GH200, GB200 and the like.")
    if purpose is Purpose.OS_MANAGED:
        blocks |= _numa_blocks(facts, root, advice)
    else:
        blocks[_MODPROBE] = _cdmm_block(facts, advice)
    return ConfigurePlan(advice + _conflicts(root, blocks), _edits(root, blocks))


def plan_undo(root: Path) -> ConfigurePlan:
    return ConfigurePlan([], _edits(root, {}))


def _cdmm_block(facts: Facts, advice: list[str]) -> str:
    if facts.driver_predates(coherency.FIRST_WITH_CDMM):
        raise UnsupportedError(
            f"CDMM suits this, but driver {facts.driver} does not have it. Upgrade to 580.65.06 or "
            "newer, and run this again."
        )
    advice.append(
        "Under CDMM, memory from malloc never migrates to the GPU. Driver 580.65.06 has neither "
        "MIG nor GPUDirect Storage in that mode: if you need them, see your driver's release notes."
    )
    if any(gpu.has_mig for gpu in facts.gpus):
        advice.append("MIG is on here.")
    return f"options nvidia {_MODE}=driver"


def _numa_blocks(facts: Facts, root: Path, advice: list[str]) -> dict[str, str]:
    options = [] if facts.driver_predates(coherency.FIRST_WITH_CDMM) else [f"{_MODE}=numa"]
    if any(f"{_OLD_SWITCH}=0" in line for _, line in _foreign_options(root)):
        options.append(f"{_OLD_SWITCH}=1")
    has_drop_ins = (root / _GRUB_DROP_IN).parent.is_dir()
    grub = _GRUB if (root / _GRUB).exists() and not has_drop_ins else _GRUB_DROP_IN
    if not (root / _GRUB).exists() or (root / "boot/loader/entries").is_dir():
        advice.append(
            f"This system may not take its kernel command line from /{_GRUB}. Add "
            f"{_ONLINE_MOVABLE} with its own tool, such as grubby."
        )
    blocks = {grub: _GRUB_LINE}
    return blocks | ({_MODPROBE: f"options nvidia {' '.join(options)}"} if options else {})


def _foreign_options(root: Path) -> list[tuple[Path, str]]:
    """Return the `options nvidia` lines outside our block, each with its file."""
    folders = ("etc", "run", "usr/lib")
    paths = sorted(path for folder in folders for path in root.glob(f"{folder}/modprobe.d/*.conf"))
    return [
        (path, line)
        for path in filter(Path.is_file, paths)
        for line in _BLOCK.sub("", read_text(path) or "").replace("\\\n", " ").splitlines()
        if re.match(r"\s*options\s+nvidia\s", line)
    ]


def _conflicts(root: Path, blocks: dict[str, str]) -> list[str]:
    """Return a warning for each setting elsewhere that competes with ours."""
    ours = Path(_MODPROBE).name
    conflicts = [
        f"{path} also sets {option}. "
        + ("Ours is read later, and wins." if path.name <= ours else "It wins, so remove that.")
        for path, line in _foreign_options(root)
        for option in (_MODE, _OLD_SWITCH)
        if option in line and option in blocks.get(_MODPROBE, "")
    ]
    later = [path for path in root.glob("etc/sysctl.d/*.conf") if path.name > ours]
    for path in filter(Path.is_file, [root / "etc/sysctl.conf", *later] * (_SYSCTL in blocks)):
        if re.search(r"(?m)^\s*kernel[./]numa_balancing\s*=\s*[1-9]", read_text(path) or ""):
            conflicts.append(f"{path} turns kernel.numa_balancing on, and can win. Remove that.")
    if _MODPROBE in blocks and f"nvidia.{_MODE}" in (read_text(root / "proc/cmdline") or ""):
        conflicts.append(f"The kernel command line also sets {_MODE}. It wins, so remove that.")
    return conflicts


def _edits(root: Path, blocks: dict[str, str]) -> list[FileEdit]:
    """Order the edits so that a backup exists before its file changes and until it is restored."""
    edits: list[FileEdit] = []
    for name in (_MODPROBE, _SYSCTL, _GRUB_DROP_IN, _GRUB):
        path, backup_path = root / name, root / (name + _BACKUP)
        if not all(each.resolve().is_relative_to(root.resolve()) for each in (path, backup_path)):
            raise ArgumentError(f"{path} leads out of {root} by a link. Replace it with a file.")
        text, backup = read_text(path), read_text(backup_path)
        original = _without_block(path, text, backup)
        if name in blocks:
            block = f"{_BEGIN}\n{_KEEP_OUT}\n{blocks[name]}\n{_END}\n"
            replaced, found = _BLOCK.subn(block, text or "")
            changed = replaced if found else _with_newline(replaced) + block
            edits.append(FileEdit(backup_path, backup, original, like=path))
            edits.append(FileEdit(path, text, changed))
        else:
            edits += FileEdit(path, text, original), FileEdit(backup_path, backup, None)
    return edits


def _without_block(path: Path, text: str | None, backup: str | None) -> str | None:
    if text is None:
        return None
    rest, found = _BLOCK.subn("", text)
    if text.count(_BEGIN) != found or text.count(_END) != found:
        raise ArgumentError(f"{path} has lost a marker of Overspill's block. Remove the rest.")
    for line in "".join(_BLOCK.findall(text)).splitlines():
        if line not in _OUR_LINES and not _OUR_OPTIONS.fullmatch(line):
            raise ArgumentError(
                f"{path} was edited inside Overspill's block, and that would be lost. Move this "
                f"line below the block: {line}"
            )
    if not found:
        return text
    return backup if rest == _with_newline(backup or "") else rest


def _with_newline(text: str) -> str:
    return text if text[-1:] in ("", "\n") else text + "\n"
