"""The layout of `--help`. It is plain text, because typer's panels are slow to load."""

from typing import Any

from typer.core import TyperCommand


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        parameters: list[Any] = self.get_params(ctx)
        for parameter in parameters:
            if parameter.param_type_name == "argument":
                group, record = "Arguments", (parameter.metavar, parameter.help or "")
            else:
                group = getattr(parameter, "rich_help_panel", None) or "Other"
                record = parameter.get_help_record(ctx)
            groups.setdefault(group, []).append(record)
        for group in sorted(groups, key="Other".__eq__):
            with formatter.section(group):
                formatter.write_dl(groups[group], col_max=24)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        """On one line, so that it can be copied."""
        formatter.write(f"\nExample:\n  arrowpack {self.name} {self.epilog}\n")
