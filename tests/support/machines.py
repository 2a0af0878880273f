"""Hand-made machines: as a record, or as the /proc and /sys tree that one is read from."""

from msgspec.structs import replace

from throughput.records.machine import Cache, Cpu, Gpu, GpuSet, Machine


def machine(cores, siblings=1, sockets=1, gpus=0, **changes):
    """Return a machine with `cores` in all, on which CPU `n + cores` is the sibling of CPU `n`.

    Each socket is a NUMA node with a 32 MiB L3. The cards are spread over the sockets in order.
    """
    socket_of = [core * sockets // cores for core in range(cores)]
    cpus = tuple(
        Cpu(rank * cores + core, core, socket, socket)
        for rank in range(siblings)
        for core, socket in enumerate(socket_of)
    )
    cards = tuple(
        Gpu(
            uuid=f"GPU-{index}",
            name="Test GPU",
            memory_bytes=16 * 10**9,
            free_bytes=16 * 10**9,
            near_cpus=tuple(cpu.id for cpu in cpus if cpu.socket == index * sockets // gpus),
            other_processes=0,
        )
        for index in range(gpus)
    )
    whole = Machine(
        model="Test CPU",
        cpus=cpus,
        memory_bytes=256 * 10**9,
        available_bytes=256 * 10**9,
        caches=(Cache(3, 32 * 2**20, sockets),),
        gpus=GpuSet(cards, "580.65") if cards else GpuSet(problem="no NVIDIA driver is installed"),
    )
    return replace(whole, **changes)


def write_tree(root, files):
    """Write each file, given by its path under `root`, and return `root`."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root


def linux_files(cores, siblings=1, sockets=1, adjacent=False):
    """Return what Linux shows of such a machine. `adjacent` numbers siblings 0-1, 2-3 and so on."""

    def ids(*some_cores):
        return sorted(
            core * siblings + rank if adjacent else rank * cores + core
            for core in some_cores
            for rank in range(siblings)
        )

    def listed(cpus):
        is_span = len(cpus) > 1 and cpus[-1] - cpus[0] == len(cpus) - 1
        return f"{cpus[0]}-{cpus[-1]}" if is_span else ",".join(map(str, cpus))

    files = {
        "proc/cpuinfo": "processor\t: 0\nmodel name\t: Test CPU\nflags\t\t: fpu sse4_2 avx avx2",
        "proc/meminfo": "MemTotal:       67108864 kB\nMemAvailable:   50331648 kB",
    }
    per_socket = cores // sockets
    for socket in range(sockets):
        own_cores = range(socket * per_socket, (socket + 1) * per_socket)
        files[f"sys/devices/system/node/node{socket}/cpulist"] = listed(ids(*own_cores))
        for core in own_cores:
            caches = [
                (1, "Data", "48K", ids(core)),
                (1, "Instruction", "64K", ids(core)),
                (3, "Unified", "32768K", ids(*own_cores)),
            ]
            for cpu in ids(core):
                folder = f"sys/devices/system/cpu/cpu{cpu}"
                files[f"{folder}/topology/thread_siblings_list"] = listed(ids(core))
                files[f"{folder}/topology/physical_package_id"] = socket
                for index, (level, kind, size, shared) in enumerate(caches):
                    cache = {"level": level, "type": kind, "size": size}
                    cache["shared_cpu_list"] = listed(shared)
                    files |= {f"{folder}/cache/index{index}/{k}": v for k, v in cache.items()}
    return files
