"""rl-zoo support, and the ``sb3-robust`` command. All but ``plan`` needs the extra ``zoo``."""

__all__ = ["register"]


def register() -> None:
    """
    Add ``robust_q``, ``robust_tdc``, ``robust_dqn``, ``robust_sac`` and ``robust_ppo`` to rl-zoo, with their configs
    and search spaces.

    Call it before the zoo's ``train`` or ``enjoy``. Calling it again does nothing, and other algorithms are untouched.
    """
    from sb3_robust.common.extras import require_zoo

    require_zoo()
    from sb3_robust.zoo.registration import install

    install()
