"""`python -m halfwise`."""

from halfwise.cli import main

if __name__ == "__main__":
    main()
