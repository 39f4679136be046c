"""Run a command in a throwaway VM with real cgroup v2, systemd, a scratch disk and no network card.

The VM sees this machine's files, read-only, under an overlay in its own memory.
Usage: python -m tests.lab.vm COMMAND [ARG...]
"""

import compileall
import os
import re
import shlex
import shutil
import struct
import subprocess
import sys
import tempfile
from compression import lzma
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
# The Makefile installs these from conda-forge.
COUNTERPARTS = CHECKOUT / ".cache/counterparts/bin"
OLDEST_PYTHON = CHECKOUT / ".cache/oldest-python/bin/python"
CACHE = CHECKOUT / ".cache" / "vm"
# Such as 6.12, for Debian 12's linux-image-6.12-amd64.
SERIES = os.environ.get("VM_KERNEL", "")
KERNEL = CACHE / f"kernel{SERIES}"
MARKER = Path("/etc/quotad-test-vm")
SCRATCH = Path("/scratch")
BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "overlay", "crc32c", "ext4")
# It only ends a VM that has hung. Tests have timeouts of their own, on the VM's clock.
LONGEST_RUN = 4 * 3600
# The emulator can reuse the code that it has translated only while programs load at the same addresses.
KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off norandmaps apparmor=0 sysrq_always_enabled"

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mkdir -p /dev /lower /memory /root
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module 2>/dev/null; done
set -e
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /lower
mount -t tmpfs -o size=2g,mode=755 memory /memory
mkdir /memory/upper /memory/work
mount -t overlay -o lowerdir=/lower,upperdir=/memory/upper,workdir=/memory/work root /root
mkdir -p /root/scratch /root/exchange /root/lib/modules/{release}
mount -t 9p -o trans=virtio,version=9p2000.L exchange /root/exchange
mount -t ext4 /dev/vda1 /root/scratch
chmod 1777 /root/scratch
mount -o bind /lower{modules} /root/lib/modules/{release}
rm -f /root/.dockerenv /root/etc/fstab /root/etc/resolv.conf
echo 0123456789abcdef0123456789abcdef > /root/etc/machine-id
touch /root{marker} /root/etc/resolv.conf
cp /root/exchange/job.service /root/etc/systemd/system/
exec switch_root /root /lib/systemd/systemd --unit=job.service
"""

SERVICE = """[Unit]
DefaultDependencies=no
[Service]
ExecStart=/bin/sh /exchange/job.sh
TasksMax=infinity
OOMPolicy=continue
"""

JOB = """exec >/dev/hvc0 2>&1
stty -F /dev/hvc0 -onlcr
export HOME=/root LANG=C.UTF-8 PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1 TMPDIR={scratch}
export VM_KERNEL={series} NO_COLOR=1
cd {directory}
{command}
echo $? > /exchange/status
sleep 0.3
echo o > /proc/sysrq-trigger
"""


def inside_vm():
    return MARKER.exists()


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def download_kernel(folder):
    """Its package. The default is Debian 12's on any distribution: 6.1 is the oldest kernel that quotad supports,
    and Debian's runsc takes every network namespace of a newer one for the root one.
    """
    if SERIES:
        output_of("apt-get", "update", "-qq")
        depends = output_of("apt-cache", "depends", f"linux-image-{SERIES}-amd64")
        name = re.search(r"Depends: (linux-image-\d\S+)", depends)[1]
        output_of("apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", name, cwd=folder)
    else:
        wanted = ("--download-only", "--variant=minbase", "--include=linux-image-amd64", "bookworm")
        output_of("/usr/sbin/debootstrap", *wanted, folder)
    return next(Path(folder).rglob("linux-image-[0-9]*.deb"))


def unpacked_kernel():
    """The kernel image and its modules' folder. The package is unpacked, not installed."""
    root = KERNEL
    if not root.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            staging = Path(folder, "unpacked")
            output_of("dpkg-deb", "-x", download_kernel(folder), staging)
            if not (staging / "lib").exists():
                (staging / "lib").symlink_to("usr/lib")
            output_of("/sbin/depmod", "-b", staging, next((staging / "lib/modules").iterdir()).name)
            staging.rename(root)
    return next(root.glob("boot/vmlinuz-*")), next((root / "lib/modules").iterdir())


def build_initramfs(folder, init, module_names, programs=()):
    """A busybox root whose /modules has the named modules, in the order in which they load."""
    _, modules = unpacked_kernel()
    tree = folder / "initramfs"
    (tree / "modules").mkdir(parents=True)
    (tree / "bin").mkdir()
    for program in ("/bin/busybox", *programs):
        shutil.copy(program, tree / "bin")
    plan = output_of("/sbin/modprobe", "-d", KERNEL, "-S", modules.name, "--show-depends", "-a", *module_names)
    for number, path in enumerate(dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.MULTILINE))):
        unpack = lzma.decompress if path.endswith(".xz") else bytes
        (tree / f"modules/{number:02}.ko").write_bytes(unpack(Path(path).read_bytes()))
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    output_of("sh", "-c", "find . | cpio --quiet -o -H newc > ../initramfs.cpio", cwd=tree)
    return folder / "initramfs.cpio"


def build_disk(path):
    """ext4 on a partition, because a partition's device number is one that `io.max` rejects."""
    first, sectors = 2048, 8 << 20
    with path.open("wb") as disk:
        disk.write(bytes(446) + struct.pack("<4xB3xII48x", 0x83, first, sectors) + b"\x55\xaa")
        disk.truncate((first + sectors) * 512)
    output_of("/sbin/mkfs.ext4", "-q", "-E", f"lazy_itable_init=0,offset={first * 512}", path, f"{sectors // 2}k")


def has_kvm():
    """A /dev/kvm on a processor with no virtualisation, as under PVM, cannot boot an ordinary kernel."""
    in_hardware = re.search(r"\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text())
    return bool(in_hardware) and os.access("/dev/kvm", os.R_OK | os.W_OK) and os.environ.get("VM_ACCEL") != "tcg"


def processors(real_time):
    """QEMU's options. Ask for real time if the VM must agree with a clock outside it.

    Otherwise an emulated VM's clock counts instructions, 2 ns for each. What runs in there then takes the same time
    however slow or busy this machine is. QEMU can do that fairly for one processor only.
    """
    if has_kvm():
        return ["-accel", "kvm", "-smp", "2"]
    if real_time:
        return ["-accel", "tcg,thread=multi", "-smp", "2"]
    return ["-accel", "tcg", "-smp", "1", "-icount", "shift=1"]


def prepare_boot(folder, command, real_time=False):
    """QEMU's arguments. The VM sees the folder as /exchange."""
    image, modules = unpacked_kernel()
    for package in ("quotad", "tests/lab"):
        compileall.compile_dir(CHECKOUT / package, quiet=1)
    init = INIT.format(release=modules.name, modules=modules.resolve(), marker=MARKER)
    (folder / "job.service").write_text(SERVICE)
    job = JOB.format(
        directory=shlex.quote(str(Path.cwd())), command=shlex.join(map(str, command)), scratch=SCRATCH, series=SERIES
    )
    (folder / "job.sh").write_text(job)
    build_disk(folder / "scratch.img")
    return [
        *("qemu-system-x86_64", *processors(real_time), "-cpu", "max", "-m", "3G"),
        *("-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-kernel", image, "-initrd", build_initramfs(folder, init, BOOT_MODULES)),
        *("-append", KERNEL_OPTIONS),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-virtfs", f"local,path={folder},mount_tag=exchange,security_model=none"),
        *("-drive", f"file={folder}/scratch.img,format=raw,if=virtio,cache=unsafe"),
        *("-serial", f"file:{folder}/console.log"),
        *("-device", "virtio-serial", "-chardev", "stdio,id=job,signal=on", "-device", "virtconsole,chardev=job"),
    ]


def run_in_vm(command, real_time=False):
    """The command's exit status. Its output goes to this process's."""
    with tempfile.TemporaryDirectory(prefix="quotad-vm-") as name:
        folder = Path(name)
        qemu = prepare_boot(folder, command, real_time)
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=LONGEST_RUN, check=True)
        if not (folder / "status").exists():
            print("The VM stopped early. Its console:", (folder / "console.log").read_text(errors="replace")[-5000:])
            return 1
        return int((folder / "status").read_text())


if __name__ == "__main__":
    sys.exit(run_in_vm(sys.argv[1:]))
