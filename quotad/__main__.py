"""The `quotad` command. The hook runs before every tool call, so it loads none of the rest."""

import sys

lazy from quotad.cli.main import main as run_command
lazy from quotad.hook import main as run_hook


def main() -> None:
    if sys.argv[1:] == ["hook"]:
        run_hook()
    else:
        run_command()


if __name__ == "__main__":
    main()
