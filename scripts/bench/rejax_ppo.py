"""Prints the CPU seconds of a step of rejax's PPO on CartPole, on one core. It needs rejax and gymnax 0.0.9."""

import os
import sys
import time


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Before JAX counts the cores.
    import jax
    from rejax import PPO

    n_steps = max(int(sys.argv[1]) // 4096, 1) * 4096
    algorithm = PPO.create(
        env="CartPole-v1",
        total_timesteps=n_steps,
        eval_freq=n_steps,
        num_envs=128,
        num_steps=32,
        num_minibatches=8,
        num_epochs=4,
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    )
    train = jax.jit(algorithm.replace(eval_callback=lambda *_: 0).train)
    jax.block_until_ready(train(jax.random.PRNGKey(0)))
    began = time.process_time()
    jax.block_until_ready(train(jax.random.PRNGKey(1)))
    print((time.process_time() - began) / n_steps)


if __name__ == "__main__":
    main()
