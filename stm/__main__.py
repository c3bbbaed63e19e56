"""`python -m stm`, which is also how torchrun starts it."""

from stm.cli import main

if __name__ == "__main__":
    main()
