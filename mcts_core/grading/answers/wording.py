"""What varies between languages and writers, as tables. Entries are regular expressions, in any letter case."""

from typing import NamedTuple


class Language(NamedTuple):
    announces: str
    """What is read as "The answer is"."""
    denies: str
    """What makes the value after it no answer."""
    bounds: str = ""
    """What does so only right after an announcement, since "she needs at least 5 buses" does answer."""
    denies_after: str = ""
    """What makes the value before it no answer."""
    either: str = ""
    minus: str = ""
    option: str = ""
    """What may stand before the letter of a choice."""


LANGUAGES = {
    "English": Language(
        r"\banswer\** (?:[—–]|-(?= ))|\bans[.:](?= )|\banswer:\**\s+-(?= )",
        r"not(?: be| equal(?: to)?| exactly)?|cannot be|\w+n't(?: be)?|never|no longer|neither|nor|anything but"
        r"|except|exceeds|different from|≠|(?<![\w)}])!=|\\neq?|(?<= )[<>]=?|[≤≥]"
        r"|(?:greater|more|less|fewer|larger|smaller|bigger|higher|lower|other) than(?: or equal to)?",
        r"at least|at most|over|under|above|below|up to|between|from|close to|[<>]"
        r"|twice|half(?: of)?|(?:root|multiple|factor) of|divisible by"
        r"|(?:(?:one|any|either) of|among)(?: the following| these)?:?",
        r"(?:[a-z]+ )?or (?:more|less|fewer|greater|higher|lower|above|below|so)\b|at (?:most|least)(?!,? \w)"
        r"|is (?:wrong|incorrect|false|not (?:the answer|right|correct))",
        "or",
        "negative|minus",
        r"(?:option|choice|letter)s?|either|both|therefore|(?:most )?likely|clearly|probably|definitely|actually",
    ),
    "Chinese": Language(
        r"(?:答案|结果|結果|正确选项)(?:应该?|就)?(?:是|为|為|选|:)|(?:故|应|所以|因此|本题|^)[选選]择?|答:",
        "不是|不等于|大于|小于|超过|答案至[少多][是为]?",
        "至少|至多|最多",
        "以[上下]",
        "或者?|还是|還是",
        "[负負]|零下",
        "选项",
    ),
    "Japanese": Language(
        "(?:答え|正解|解答)(?:は|:)", "", denies_after="では|じゃ|より|未満", either="か|または", minus="マイナス"
    ),
    "Korean": Language(
        "(?:정답|답)(?:은|:)", "", denies_after="[이가] 아[니닙]|이[상하]|보다", either="또는", minus="마이너스"
    ),
    "Hindi": Language("उत्तर ?(?:है|:)", "", "कम से कम", "नहीं|से (?:अधिक|कम|ज़्यादा)", "या", "ऋण"),
    "Arabic": Language(
        "(?:الإجابة|الجواب)(?: الصحيحة?)? ?(?:هي|هو|:)", "ليست?|(?:أكبر|أكثر|أقل|أصغر) من", either="أو", minus="سالب"
    ),
    "Russian, Ukrainian": Language(
        r"\b(?:ответ|відповідь) ?(?:[:—]|равен)",
        "не|больше|меньше|более|менее",
        "минимум|максимум|между|от",
        either="или|або",
        minus="минус|мінус",
        option="вариант",
    ),
    "Greek": Language(r"\bαπάντηση(?: είναι|:)", "δεν είναι|όχι", "τουλάχιστον", either="ή", minus="μείον"),
    "German": Language(
        r"\b(?:antwort|ergebnis|lösung)(?: ist\b| lautet\b| beträgt\b)|\b(?:antwort|ergebnis) ?:",
        "nicht|(?:größer|kleiner|mehr|weniger) als",
        "mindestens|höchstens|über|unter|zwischen",
        either="oder",
    ),
    "French": Language(
        r"\b(?:réponse|résultat)(?: finale?| correcte?)?(?: est\b| ?:)",
        "pas|(?:plus|moins)(?: grande?| petite?)? (?:de|que)|(?:sup|inf)érieure? à",
        "au moins|au plus|entre",
        either="ou",
        minus="moins",
        option="la|l'option",
    ),
    "Spanish, Portuguese": Language(
        r"\b(?:respuesta|resposta|resultado)(?: final| correc?t[ao])?(?: es\b| é\b| ?:)",
        "no es|não é|(?:mayor|maior|menor|más|mais|menos) (?:que|de|do que)",
        "(?:al|pelo) menos|(?:como|no) m(?:áx|ín)imo",
        either="o",
        minus="menos",
        option="(?:a )?(?:opción|opção|letra|alternativa)",
    ),
    "Italian": Language(
        r"\b(?:risposta|risultato)(?: finale| corrett[ao])?(?: è\b| ?:)",
        "non è|(?:maggiore|minore|più|meno) di",
        "almeno|al massimo|tra",
        either="oppure",
        minus="meno",
    ),
    "Dutch": Language(r"\bantwoord(?: is\b| ?:)", "niet|(?:groter|kleiner|meer|minder) dan", "minstens|hoogstens"),
    "Polish, Czech": Language(
        r"\b(?:odpowiedź|odpověď)(?: to\b| je\b| ?:)",
        "nie|není|(?:więcej|mniej) niż|(?:více|méně) než",
        "co najmniej|alespoň|ponad",
        either="lub|albo|nebo",
    ),
    "Turkish": Language(r"\b(?:cevap|yanıt) ?:|\bdoğru cevap", "", "en az|en fazla", "değil", "veya", "eksi"),
    "Indonesian": Language(r"\bjawaban(?:nya)?(?: adalah\b| ?:)", "bukan|(?:lebih|kurang) dari", either="atau"),
    "Vietnamese": Language(
        r"\bđáp án(?: là\b| ?:)", "không phải(?: là)?|(?:lớn|nhỏ) hơn", "ít nhất", either="hoặc", minus="âm"
    ),
}
ANY = Language(*("|".join(filter(None, entries)) for entries in zip(*LANGUAGES.values(), strict=True)))

CONDITIONS = r"if|had|otherwise|suppose|supposing|unless|without"
# Before "the answer is", these say that it is not.
DOUBTS = r"(?:(?:not|n't) (?:think|believe|say|mean|true|sure|certain|clear)|doubt)(?: that| if| whether)?"
REFUSALS = r"(?:cannot|can't|unable to|impossible to)(?: be)? (?:solve|determine|answer|tell)"
# What was said before these no longer counts.
RETRACTIONS = (
    r"(?:wait|no|actually|oops|sorry),? (?:no\b(?! \w)|wait\b|that(?:'s| is) (?:wrong|incorrect|not right))"
    r"|I made a mistake|scratch that"
)
# Each is read as a plain "or".
HEDGES = (
    r"[.,]? \(?or,? (?:maybe|perhaps|possibly)(?: it is| it's)?| \(or|\. or(?= [\d$(\\])"
    r"|,? (?:but|though|although|however,) it (?:could|might|may) (?:also )?be"
)
# Between two numbers, these begin a remark on the first. Any other single word joins them, as in "3 times 4".
PREPOSITIONS = r"in|for|after|on|at|with|per|from|by|during|within|across|since|because|when|where|as|if|is|the"
SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    **dict.fromkeys(("thousand", "tausend", "mille", "mil", "mila", "duizend", "tysi[ąę]c[ey]?", "ribu"), 10**3),
    **dict.fromkeys(("тыс(?:яч[аи]?)?", "nghìn", "हजार", "हज़ार", "ألف", "آلاف"), 10**3),
    **dict.fromkeys(("lakh", "लाख"), 10**5),
    **dict.fromkeys((r"mill?(?:ion|yon|joen|ón|on|hão|hõe)(?:en?|i|y|ów)?", "mio", "juta", "triệu"), 10**6),
    **dict.fromkeys(("миллион(?:а|ов)?", "млн", "مليون"), 10**6),
    **dict.fromkeys(("crore", "करोड़"), 10**7),
    **dict.fromkeys(("billion", r"mill?[ijy]ard?(?:en?|i|o|y|ów)?", "mrd", "миллиард(?:а|ов)?", "млрд"), 10**9),
    "trillion": 10**12,
}
MONEY_SCALES = {"k": "thousand", "m": "million", "bn?": "billion"}
PARTS = {"a half": "1/2", "a third": "1/3", "a quarter": "1/4", "three quarters": "3/4"}
NUMERATORS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
DENOMINATORS = ("hal(?:f|ve)", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
# Names that Pint does not know, by the name that it does.
UNITS = {
    "km": "千米|公里|км|キロメートル",
    "m": "米|м|метр(?:а|ов)?|メートル",
    "cm": "厘米|см|センチ",
    "mm": "毫米|мм",
    "kg": "千克|公斤|кг|kgs|kilos?",
    "g": "克|г",
    "hour": "小时|時間|ч|час(?:а|ов)?|stunden?|heures?|horas?",
    "minute": "分钟|мин(?:ут[аы]?)?|minuten|minutos?",
    "degC": "(?:degrees? )?celsius|degrees? c",
    "degF": "(?:degrees? )?fahrenheit|degrees? f",
    "centidollar": "cents?",
}
# What stands around a final answer, and is read as a box.
WRAPPERS = (
    (r"<(?:final[_ ]?answer|final|result)>", r"</(?:final[_ ]?answer|final|result)>"),
    (r"<\|begin_of_box\|>", r"<\|end_of_box\|>"),
    (r'"final_?answer": ?"?', r'(?:"|(?=[,}]))'),
)
# What is read as bold.
EMPHASIS = (
    ("<(?:b|strong|em|i|u|mark)>", "</(?:b|strong|em|i|u|mark)>"),
    (r"(?<![\w})\\])__?(?=[^\s_{])", r"(?<=\S)__?(?![\w{])"),
    (r"(?<![\w})*^])\*(?=[\d$])", r"(?<=[\w%])\*(?![\w*(])"),
    (r"[【«]|\[\[(?=\w+\]\])", r"[】»]|\]\]"),
)
BOXES = r"boxed|fbox|framebox|Aboxed"
NUMBER_WORD_LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl")
