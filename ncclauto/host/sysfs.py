"""Reading the kernel's one-value files."""

from pathlib import Path


def read(path: Path) -> str:
    """The file's value, or "" where it has none: sysfs says so with errors such as EINVAL."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int:
    text = read(path)
    return int(text) if text.isdigit() else 0


def children(path: Path) -> list[Path]:
    """Entries in natural order: mlx5_2 comes before mlx5_10."""
    try:
        return sorted(path.iterdir(), key=lambda child: (len(child.name), child.name))
    except OSError:
        return []
