from tdac_envs.compiler.program import _unpickle

__all__ = ["_unpickle"]
