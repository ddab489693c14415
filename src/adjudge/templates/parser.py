"""The template parser. `line.lark` parses each line, and recursive descent builds blocks, fences and branches."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Literal, NamedTuple, cast

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken

from adjudge.core.evidence import DecisionSource
from adjudge.templates.embedded_python import compile_expression, compile_statements
from adjudge.templates.syntax import (
    MAX_DEPTH,
    Assignment,
    BindingReference,
    BindingTarget,
    Block,
    ComputedSubstitution,
    IfStatement,
    Program,
    PythonCode,
    ReturnStatement,
    SourceLine,
    SourceLocation,
    Statement,
    Substitution,
    TemplateText,
    TemplateValue,
    TextSegment,
)

type LineKind = Literal["block", "declaration", "assignment", "return", "if", "else", "fence", "row", "code", "comment"]

_ESCAPES = {"n": "\n", "t": "\t", "s": " "}
_CODE_LINE_PATTERN = re.compile(r"`([^`]+)`\s*(#(?!##).*)?")

# Error messages by a pattern for the start of the line.
_UNSUPPORTED_SYNTAX_MESSAGES = {
    r"@": "Procedures are not supported. Call a function between backticks, or write \\@ for a literal @.",
    r"~": "`~` types are not supported. Define the type in Python, or write \\~ for a literal ~.",
    r"(>\s*)?elif\s*:|>\s*elif\b": "`elif` is not supported. Nest another `> if:` under `> else:`.",
    r">\s*(loop|for|while|map)\b": "Loops are not supported. Call the query from a Python loop.",
    r">(?!>|\s*(if|else)\s*:)": "The only directives are `> if:` and `> else:`. Set the model in Python.",
}
# Error messages by a pattern for the text at which the grammar failed. The first match applies.
_SYNTAX_ERROR_MESSAGES = {
    r"###": "`###` comments are not supported. Start each line of a comment with one #.",
    r"<<": "`<<` is not supported. Add an output such as [answer: bool], or write \\< for a literal <.",
    r"<\s*[\w.]+\s*\(": "Calls in angle brackets are not supported. Write <`function(argument)`>.",
    r"<\s*\w+[.\[]": "Angle brackets must contain an identifier. For an attribute or index, write <`expression`>.",
    r"<": "Unclosed <. Write <name>, <`expression`>, or \\< for a literal <.",
    r"\\$": "A line cannot end with a backslash. Start another row, or write \\\\ for a literal backslash.",
    r"\\": "Unknown escape sequence. For a literal backslash, write \\\\ in a raw docstring.",
    r"```": "A code fence takes no language label, and its code starts on the next line.",
    r"`": "Unclosed backtick. Close it, or write \\` for a literal backtick.",
    r"\]": "Unmatched ]. Write \\] for a literal ].",
    r"": "Unexpected text after the statement. Start a new line.",
}


class ParsedLine(NamedTuple):
    """One parsed line. `target` is the binding before `=` or `:=`, and `code` the source of a "code" line."""

    kind: LineKind
    location: SourceLocation
    segments: TemplateText = ()
    target: BindingTarget | None = None
    is_fence_start: bool = False
    code: str = ""


def parse_template(lines: Sequence[SourceLine]) -> Program:
    """Parse `lines` into a program, or raise `TemplateError` at the first syntax error."""
    parser = _StatementParser(lines)
    if (first_line := parser.peek_line()) is None:
        location = lines[0].location if lines else SourceLocation(DecisionSource())
        raise location.build_error("The template has no statements. Start a block with >>.")
    statements = parser.parse_statements(parser.indent, 0)
    if (dedented_line := parser.peek_line()) is not None:
        raise dedented_line.location.build_error("The line is indented less than the first statement.")
    if first_line.kind == "fence" and isinstance(prelude := statements[0], PythonCode):
        return Program(prelude, statements[1:])
    return Program(None, statements)


class _StatementParser:
    """A recursive descent parser with one line of lookahead."""

    def __init__(self, lines: Sequence[SourceLine]) -> None:
        self._lines, self._line_index = lines, 0
        self._lookahead: ParsedLine | None = None
        self._is_after_blank_line = False

    @property
    def indent(self) -> int:
        return self._lines[self._line_index].indent

    def peek_line(self) -> ParsedLine | None:
        """Return the next line that is neither blank nor a comment, without consuming it."""
        while self._lookahead is None and self._line_index < len(self._lines):
            location = self._lines[self._line_index].location
            self._is_after_blank_line |= not location.text
            if location.text and (line := parse_line(location)).kind != "comment":
                self._lookahead = line
            else:
                self._line_index += 1
        return self._lookahead

    def parse_statements(self, indent: int, depth: int) -> tuple[Statement, ...]:
        statements = []
        while (line := self.peek_line()) is not None and self.indent >= indent:
            if self.indent > indent:
                raise line.location.build_error("Unexpected indentation. Align the line with adjacent statements.")
            self._consume_line()
            statements.append(self._parse_statement(line, indent, depth))
        return tuple(statements)

    def _consume_line(self) -> None:
        self._line_index += 1
        self._lookahead, self._is_after_blank_line = None, False

    def _parse_statement(self, line: ParsedLine, indent: int, depth: int) -> Statement:
        match line.kind:
            case "block":
                return self._parse_block(line, indent)
            case "if":
                return self._parse_if_statement(line, indent, depth + 1)
            case "return":
                return ReturnStatement(self._parse_value(line), line.location)
            case "fence":
                return self._parse_fence(line, is_return_allowed=False)
            case "code":
                return compile_statements([SourceLine(line.code.strip(), 0, line.location)], line.location)
            case "else":
                raise line.location.build_error("`> else:` has no `> if:` at the same indentation.")
        if line.target is None:
            raise line.location.build_error("The text is outside any block. Start it with >>, or with # for a comment.")
        if line.kind == "assignment" and line.target.type is not None:
            raise line.location.build_error("`:=` does not accept a type. Remove the type, or declare with `=`.")
        return Assignment(line.target, self._parse_value(line), is_declaration=line.kind == "declaration")

    def _parse_block(self, first_line: ParsedLine, indent: int) -> Block:
        rows = [first_line]
        while (row := self.peek_line()) and row.kind == "row" and self.indent >= indent:
            if self._is_after_blank_line:
                break
            rows.append(row)
            self._consume_line()
        block = _build_block(rows)
        if not block.outputs:
            raise first_line.location.build_error("The block has no output. Add one, such as [answer: bool].")
        output_names: set[str] = set()
        for output in block.outputs:
            if output.name in output_names:
                raise output.location.build_error(f'The block declares the output "{output.name}" twice. Rename one.')
            output_names.add(output.name)
        return block

    def _parse_if_statement(self, line: ParsedLine, indent: int, depth: int) -> IfStatement:
        if depth > MAX_DEPTH:
            raise line.location.build_error(f"Branches exceed the limit of {MAX_DEPTH} levels. Split the template.")
        test, then_body = _parse_test(line), self._parse_body(line, indent, depth)
        next_line = self.peek_line()
        if next_line is None or next_line.kind != "else" or self.indent != indent:
            return IfStatement(test, then_body, ())
        self._consume_line()
        return IfStatement(test, then_body, self._parse_body(next_line, indent, depth))

    def _parse_body(self, header_line: ParsedLine, indent: int, depth: int) -> tuple[Statement, ...]:
        if self.peek_line() is None or self.indent <= indent:
            raise header_line.location.build_error("The branch has no body. Indent its statements under it.")
        return self.parse_statements(self.indent, depth)

    def _parse_value(self, line: ParsedLine) -> TemplateValue:
        if line.is_fence_start:
            if line.segments:
                raise line.location.build_error("A code fence must be the entire value. Remove the text before it.")
            return self._parse_fence(line, is_return_allowed=True)
        match line.segments:
            case []:
                raise line.location.build_error("Expected a value after `=`: text, or Python between backticks.")
            case [ComputedSubstitution(expression, is_bare=True)]:
                return expression
        for segment in line.segments:
            if isinstance(segment, BindingTarget):
                raise segment.location.build_error("An output is valid only in a >> block. Write \\[ for a literal [.")
        return line.segments

    def _parse_fence(self, line: ParsedLine, *, is_return_allowed: bool) -> PythonCode:
        start_index = self._line_index
        for end_index in range(start_index, len(self._lines)):
            if self._lines[end_index].location.text == "```":
                self._line_index = end_index + 1
                code_lines = self._lines[start_index:end_index]
                return compile_statements(code_lines, line.location, is_return_allowed=is_return_allowed)
        raise line.location.build_error("Unclosed code fence. End it with ``` on a separate line.")


def _build_block(lines: Sequence[ParsedLine]) -> Block:
    segments = [segment for line in lines for segment in line.segments]
    return Block(
        rows=tuple(line.segments for line in lines),
        outputs=tuple(segment for segment in segments if isinstance(segment, BindingTarget)),
        substitutions=tuple(segment for segment in segments if isinstance(segment, Substitution)),
        source_text="\n".join(line.location.text for line in lines),
        location=lines[0].location,
    )


def _parse_test(line: ParsedLine) -> PythonCode | Block:
    """Parse the text after `> if:` as a Python expression if it ends with a colon, and otherwise as a claim."""
    match line.segments:
        case [ComputedSubstitution(expression, is_bare=True), str(suffix)] if suffix.strip() == ":":
            return expression
        case []:
            raise line.location.build_error("`> if:` requires a claim, or Python between backticks and then a colon.")
        case [*_, str(suffix)] if suffix.endswith(":"):
            raise line.location.build_error("A trailing colon marks a Python test. Add backticks, or remove the colon.")
    claim = _build_block([line])
    if claim.outputs:
        raise claim.outputs[0].location.build_error("A claim cannot declare an output. Use a >> block.")
    for segment in claim.substitutions:
        if isinstance(segment, ComputedSubstitution) and segment.is_bare:
            raise segment.expression.location.shift_column(-1).build_error(
                "A claim cannot contain bare backticks. For a Python test, end the line with a colon; "
                "to pass a value to the model, write <`expression`>."
            )
    return claim


@cache
def _load_line_parser() -> Lark:
    return Lark.open("line.lark", rel_to=__file__, parser="lalr")


def parse_line(location: SourceLocation) -> ParsedLine:
    """Parse `location.text`, or raise `TemplateError` with the column of the syntax error."""
    for pattern, message in _UNSUPPORTED_SYNTAX_MESSAGES.items():
        if re.match(pattern, location.text):
            raise location.build_error(message)
    if code_match := _CODE_LINE_PATTERN.fullmatch(location.text):
        return ParsedLine("code", location, code=code_match[1])
    parser = _load_line_parser().parse_interactive(location.text)
    open_brackets: list[SourceLocation] = []
    try:
        for token in parser.iter_parse():
            if token.type == "LEFT_BRACKET":
                open_brackets.append(location.shift_column(token.start_pos or 0))
            elif token.type == "RIGHT_BRACKET":
                del open_brackets[-1:]
            if len(open_brackets) > MAX_DEPTH:
                raise open_brackets[0].build_error(f"Brackets exceed the limit of {MAX_DEPTH} levels. Alias the type.")
        tree = parser.feed_eof()  # type: ignore[no-untyped-call]
    except UnexpectedInput as error:
        if open_brackets:
            raise open_brackets[0].build_error("Expected [name] or [name: type]. Write \\[ for a literal [.") from None
        raise _build_syntax_error(error, location) from None
    return _build_line(tree.children[0], location) if tree.children else ParsedLine("comment", location)


def _build_syntax_error(error: UnexpectedInput, location: SourceLocation) -> Exception:
    text, offset = location.text, error.pos_in_stream or 0
    if isinstance(error, UnexpectedToken) and text[:offset].rstrip().endswith("```"):
        offset = text.index("```")
    message = next(message for pattern, message in _SYNTAX_ERROR_MESSAGES.items() if re.match(pattern, text[offset:]))
    return location.shift_column(offset).build_error(message)


def _build_line(tree: Tree[Token], location: SourceLocation) -> ParsedLine:
    kind, children, target = cast(LineKind, str(tree.data)), list(tree.children), None
    if kind in ("declaration", "assignment"):
        target = _build_target(cast(Tree[Token], children.pop(0)), location)
    if kind in ("declaration", "assignment", "return"):
        del children[0]  # The operator.
    if is_fence_start := bool(children) and _has_token_type(children[-1], "FENCE"):
        del children[-1]
    segments = [_build_segment(child, location) for child in children]
    # Only unescaped text is stripped, so that a leading or trailing `\s` is preserved.
    for index, strip_whitespace in ((0, str.lstrip), (-1, str.rstrip)):
        if children and _has_token_type(children[index], "CHARACTERS", "EQUALS", "WALRUS"):
            segments[index] = strip_whitespace(cast(str, segments[index]))
    return ParsedLine(kind, location, tuple(filter(None, segments)), target, is_fence_start)


def _has_token_type(child: Token | Tree[Token], *token_types: str) -> bool:
    return isinstance(child, Token) and child.type in token_types


def _build_segment(child: Token | Tree[Token], location: SourceLocation) -> TextSegment:
    if isinstance(child, Tree):
        return _build_target(child, location)
    match child.type:
        case "ESCAPE":
            return _ESCAPES.get(child[1], child[1])
        case "REFERENCE":
            return BindingReference(child[1:-1].strip())
        case "BARE_EXPRESSION" | "BRACKETED_EXPRESSION":
            prefix, source, _ = child.split("`")
            expression = compile_expression(source, location.shift_column((child.start_pos or 0) + len(prefix) + 1))
            return ComputedSubstitution(expression, is_bare=not prefix)
    return str(child)


def _build_target(tree: Tree[Token], location: SourceLocation) -> BindingTarget:
    left_bracket, name_token = cast(list[Token], tree.children[:2])
    type_expression = None
    if isinstance(type_node := tree.children[2], Tree):
        source = "".join(cast(list[Token], type_node.children))
        type_expression = compile_expression(source, location.shift_column((name_token.end_pos or 0) + 1))
    return BindingTarget(name_token.strip(), type_expression, location.shift_column(left_bracket.start_pos or 0))
