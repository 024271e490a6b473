import os
import sys


def main() -> None:
    """A script with no flags for speedtune starts without the parser, which is slow to import."""
    words = sys.argv[1:]
    is_plain_run = words[:1] == ["run"] and words[1:] and not words[1].startswith("-")
    if is_plain_run and os.path.isfile(words[1]) and "SPEEDTUNE_DISABLE" not in os.environ:
        from speedtune.script.launch import launch

        launch(words[1:], {})
    from speedtune import cli

    cli.main()


if __name__ == "__main__":
    main()
