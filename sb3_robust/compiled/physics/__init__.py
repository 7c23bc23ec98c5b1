"""
Gymnasium's classic physics as compiled programs.

They must round as Gymnasium does, so each keeps its order of operations, and calls ``pow`` where it does.
"""

from sb3_robust.compiled.physics.acrobot import ACROBOT
from sb3_robust.compiled.physics.cart_pole import CART_POLE
from sb3_robust.compiled.physics.mountain_car import MOUNTAIN_CAR

PHYSICS = {each.env_class: each for each in (CART_POLE, MOUNTAIN_CAR, ACROBOT)}
