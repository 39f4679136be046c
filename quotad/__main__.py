"""The `quotad` command. The hook runs before every tool call, so it loads none of the rest."""

import sys


def main() -> None:
    if sys.argv[1:] == ["hook"]:
        from quotad.hook import main as run
    else:
        from quotad.cli.main import main as run  # type: ignore[assignment]
    run()


if __name__ == "__main__":
    main()
