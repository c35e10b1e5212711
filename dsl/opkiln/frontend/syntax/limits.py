"""How large a spec may be. The limits keep a refusal quick, and the recursion of later stages safe."""

FILE_BYTES = 1 << 20
FILE_TOKENS = 100_000
ITEM_TOKENS = 20_000
DEPTH = 100
NAME_LENGTH = 100
STRING_LENGTH = 1000
NUMBER_LENGTH = 100
INTEGER_BITS = 64
ERRORS = 100
