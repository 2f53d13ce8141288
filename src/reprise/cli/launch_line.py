"""Reading a launch line that was written for vLLM."""


def translate(arguments: list[str]) -> list[str]:
    """Spell every flag with dashes, as vLLM takes underscores too."""

    def with_dashes(argument: str) -> str:
        flag, equals, value = argument.partition("=")
        return flag.replace("_", "-") + equals + value if flag.startswith("--") else argument

    return [with_dashes(argument) for argument in arguments]
