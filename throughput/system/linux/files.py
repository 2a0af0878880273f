"""The kernel's small text files, any of which may be absent or unreadable."""

from pathlib import Path

ROOT = Path("/")


def read_text(path: Path | str) -> str:
    """Return the stripped content, or "" if there is none to be had."""
    try:
        with open(path, errors="replace") as file:  # noqa: PTH123 (a Path costs as much as the read)
            return file.read().strip()
    except OSError:
        return ""


def read_int(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.lstrip("-").isdigit() else None


def read_table(path: Path | str) -> dict[str, int]:
    """Read lines of a name and a number, as in `cpu.stat` or `meminfo`. Sizes become bytes."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }


def read_cpu_list(path: Path) -> list[int]:
    """Read a list such as "0-3,8"."""
    spans = (part.split("-") for part in read_text(path).split(",") if part)
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]
