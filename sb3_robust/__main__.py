"""``python -m sb3_robust``."""

from sb3_robust.zoo.cli import main

if __name__ == "__main__":
    main()
