"""The int8 engine for x86-64 CPUs. Its kernels are in native/, which is compiled at install."""
