"""What editors need: the formatter, the language server and a Pygments lexer."""
