from tdac_envs.compiler.program import _unpickle  # noqa: F401
