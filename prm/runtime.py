"""JAX's process-wide settings, for the commands that run a model."""

import ctypes
import os
import platform

from prm import files  # It sets up the bucket client, which the compilation cache shares.

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def configure() -> None:
    """Call this before JAX first computes."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")  # Of a GPU, as plans assume.
    import jax

    # With calls run on the caller's thread, several threads can use a CPU device at once.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if not jax.config.values["jax_compilation_cache_dir"]:
        cache = files.make_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "prm" / "jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if platform.libc_ver()[0] == "glibc":
        # XLA asks malloc for its scratch space at every call. Keep its pages between calls,
        # unless it is so large that a fragmented heap would hold several.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**28)
        mallopt(_M_TRIM_THRESHOLD, 2**29)
        mallopt(_M_TOP_PAD, 2**26)
