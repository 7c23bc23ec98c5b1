#!/bin/sh
# Runs the sweeps behind the tables in docs/choosing.md, docs/q-learning.md and docs/tdc.md, into results/.
# Finished runs are kept, so it can be stopped and started again. Its arguments go to every sweep.
set -ef
FLAGS="$*"
sweep() { python -m sb3_robust sweep $FLAGS "$@"; }
ALL="--sets global adjacent action"
SLIP=action_slip=0,0.2,0.4

sweep --env CliffWalking-v1 $ALL --contaminations 0 0.02 0.1 --shift $SLIP success_rate=0.8 random_jump=0.2
sweep --env FrozenLake8x8-v1 $ALL --contaminations 0 0.02 0.1 --shift $SLIP success_rate=0.6,2 random_jump=0.05
for env in FrozenLake-v1 CliffWalkingSlippery-v1 Taxi-v4; do sweep --env $env --shift $SLIP; done
for env in FrozenLake-v1 Taxi-v4; do sweep --algo robust_tdc --env $env --sets global action --shift $SLIP; done
sweep --env Blackjack-v1 --shift $SLIP --eval-episodes 20000

POLE="--env CartPole-v1 --shift $SLIP length=4 force_mag=0.3 observation_noise=0.1"
sweep --algo robust_tdc $POLE --sets global action --contaminations 0 0.01 0.2
sweep $POLE $ALL --contaminations 0 0.01 0.2
sweep --algo ppo $POLE
sweep --algo dqn $POLE

CAR="--env MountainCar-v0 --shift $SLIP force=0.7 observation_noise=0.01"
sweep --algo robust_tdc $CAR --sets global action
sweep --algo robust_tdc --env Acrobot-v1 --sets global action --shift $SLIP
sweep $CAR $ALL

fourier() {
    sweep --algo robust_tdc --env "$1" --contaminations "$2" --shift $SLIP -o "results/fourier/$1" \
        -params "policy_kwargs:dict(features='fourier', features_kwargs=dict(order=$3))"
}
fourier MountainCar-v0 0.02 7
fourier Acrobot-v1 0.01 "[1, 1, 1, 1, 3, 3]"
