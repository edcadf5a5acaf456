"""The progress bar of a long search, load or export."""

from tqdm import tqdm

#: Work that ends sooner shows no bar.
QUIET_SECONDS = 3.0


def progress_bar(title: str, total: int, unit: str) -> tqdm:
    """Returns a bar on stderr, which appears after `QUIET_SECONDS`. Use it in a `with` block."""
    return tqdm(
        desc=f"tlx_optim: {title}",
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=QUIET_SECONDS,
        mininterval=QUIET_SECONDS / 6,
        miniters=0,
        leave=False,
    )
