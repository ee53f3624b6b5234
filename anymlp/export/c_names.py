"""Which names a C function can have, in a file that includes math.h and is linked with the C library."""

import re
from typing import Any

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum explicit export extern false float for friend goto if inline int long main
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast std struct
    switch template this thread_local throw true try typedef typeid typename typeof typeof_unqual union
    unsigned using virtual void volatile while xor xor_eq
"""
# Patterns for the functions of math.h and complex.h, with the usual extensions. `_TAKEN` adds suffixes.
_MATHEMATICS = """
    c?a?(sin|cos|tan)h? a?(sin|cos|tan)pi atan2(pi)? c?exp exp(2|10)?(m1)? c?log(10)? log(2|10)?(p1)? log1p
    [il]?logb c?pow pow(10|n|r) [cr]?sqrt cbrt rootn compoundn hypot erfc? [lt]?gamma [jy][01n] sincos ceil
    floor trunc l?l?(round|rint) roundeven nearbyint u?fromfpx? fmod modf drem remainder remquo frexp ldexp
    scalb(l?n)? significand copysign nan next(after|toward|up|down) fdim fma
    f(max|min)(mag|imum(_mag)?(_num)?)?
    [fc]abs carg cimag creal conj cproj canonicalize finite totalorder(mag)? [gs]etpayload(sig)? signbit
    (f|d|f32x?|f64x?)(add|sub|mul|div|sqrt|fma) fpclassify isfinite isinf isnan is(sub)?normal iszero
    isunordered isgreater(equal)? isless(equal|greater)? iscanonical iseqsig issignaling
"""
_MACROS = r"""
    (FP|M|MATH|HUGE|SNAN)_\w+ HUGE INFINITY NAN SNAN(F|L|F\d+X?)? MAXFLOAT NULL math_errhandling signgam \w+_t
    linux unix i386
"""
# A function of the same name would replace the library's in the whole program.
_LIBRARY = r"""
    abort l?l?abs l?l?div imax(abs|div) (m|c|re|aligned_)alloc alloca free (at_)?quick_exit (at)?exit system
    (get|set|put)env s?rand(om)? qsort bsearch ato(f|i|l|ll) strto(d|f|ld|u?ll?|k) errno assert r?index
    mem(chr|cmp|c?cpy|move|set) strn?(cat|cmp|cpy|dup|len) strr?chr strc?spn
    str(coll|error|ftime|pbrk|str|xfrm)
    b(cmp|copy|zero) ffs v?(f|s|sn)?w?(printf|scanf) f?(get|put)w?[cs] (get|put)w?char ungetw?c perror
    f(open|reopen|close|flush|read|write|seek|tell|eof|error|[gs]etpos) clearerr rewind remove rename setv?buf
    tmp(file|nam) std(in|out|err) (c|asc|diff|gm|local|mk)?time clock signal raise (set|long)jmp setlocale
    localeconv isw?(alnum|alpha|ascii|blank|cntrl|x?digit|graph|lower|print|punct|space|upper)
    tow?(lower|upper) fe(clear|raise|test|hold)except fe[gs]et(env|round|exceptflag) feupdateenv
    open close read write select sleep fork exec[lv][ep]? pipe link kill wait stat
"""
_TAKEN = "|".join(
    [
        r"_\w*|\w*__\w*",
        *_KEYWORDS.split(),
        rf"({'|'.join(_MATHEMATICS.split())})(f|l|[fd](16|32|64|128)x?)?(_r)?",
        *_MACROS.split(),
        *_LIBRARY.split(),
    ]
)


def function_name(name: Any) -> str:
    """Return `name` if an exported function can have it, and raise otherwise."""
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(
            f"name must be a C identifier (ASCII letters, digits and _, with no digit first), not {name!r}"
        )
    if re.fullmatch(_TAKEN, name):
        raise ValueError(f"the name {name!r} is reserved in C, in C++ or in their library: choose another")
    return name
