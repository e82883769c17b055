"""Builds the C parts. The rest of the packaging is in pyproject.toml."""

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

# Without -fno-math-errno the square root stays scalar, and without -fno-trapping-math so does a choice
# between two floats. Without -ffp-contract=off, results would differ between instruction sets.
FLAGS = ["-O3", "-std=gnu11", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]


class BuildKernel(build_ext):
    """Builds with OpenMP where the compiler has it, and for one thread where it does not."""

    def build_extension(self, ext: Extension) -> None:
        if ext is not kernel:
            super().build_extension(ext)
            return
        try:
            ext.extra_compile_args, ext.extra_link_args = [*FLAGS, "-fopenmp"], ["-fopenmp"]
            super().build_extension(ext)
        except CCompilerError:
            ext.extra_compile_args, ext.extra_link_args = FLAGS, []
            super().build_extension(ext)


# A plain C library, loaded with ctypes: it is tied to no Python or torch version. It is optional, so
# that the install succeeds without a compiler.
kernel = Extension(
    "raywake.optim.kernels._native",
    ["workers/raywake/optim/kernels/cpu.c"],
    depends=["workers/raywake/optim/kernels/formats.h"],
    libraries=["m"],
    optional=True,
    py_limited_api=True,
)
# Apart from the kernel, since it needs Python's headers too.
fingerprint = Extension(
    "raywake.optim.kernels._fingerprint",
    ["workers/raywake/optim/kernels/fingerprint.c"],
    optional=True,
    py_limited_api=True,
)

setup(
    ext_modules=[kernel, fingerprint],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
