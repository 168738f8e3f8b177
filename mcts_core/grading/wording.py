"""What varies between languages and writers, as tables. Entries are regular expressions, in any letter case."""

# How an answer is announced, other than in English. Each is read as "The answer is".
ANNOUNCEMENTS = {
    "Chinese": r"(?:答案|结果|結果|正确选项)(?:应该?|就)?(?:是|为|為|选|:)|(?:故|应|所以|因此)[选選]择?|答:",
    "Japanese": r"(?:答え|正解|解答)(?:は|:)",
    "Korean": r"(?:정답|답)(?:은|:)",
    "Hindi": r"उत्तर ?(?:है|:)",
    "Arabic": r"(?:الإجابة|الجواب)(?: الصحيحة?)? ?(?:هي|هو|:)",
    "Russian, Ukrainian": r"\b(?:ответ|відповідь) ?(?:[:—]|равен)",
    "German": r"\b(?:antwort|ergebnis|lösung)(?: ist\b| lautet\b| beträgt\b)|\b(?:antwort|ergebnis) ?:",
    "French": r"\b(?:réponse|résultat)(?: finale?| correcte?)?(?: est\b| ?:)",
    "Spanish, Portuguese": r"\b(?:respuesta|resposta|resultado)(?: final| correc?t[ao])?(?: es\b| é\b| ?:)",
    "Italian": r"\b(?:risposta|risultato)(?: finale| corrett[ao])?(?: è\b| ?:)",
    "Dutch": r"\bantwoord(?: is\b| ?:)",
    "Polish, Czech": r"\b(?:odpowiedź|odpověď)(?: to\b| je\b| ?:)",
    "Turkish": r"\b(?:cevap|yanıt) ?:",
    "Indonesian": r"\bjawaban(?:nya)?(?: adalah\b| ?:)",
    "Vietnamese": r"\bđáp án(?: là\b| ?:)",
    "English, with a dash": r"\banswer\** (?:[—–]|-(?= ))",
}
# What makes the value after it no answer.
DENIALS = (
    r"not(?: be| equal(?: to)?)?|cannot be|\w+n't(?: be)?|never|≠|!=|\\neq?|nicht|pas|no es|não é|non è|не|不是|不等于"
    r"|(?:greater|more|less|fewer|larger|smaller|bigger|higher|lower|other) than(?: or equal to)?"
    r"|(?:größer|kleiner|mehr|weniger) als|(?:plus|moins) (?:de|que)|(?:mayor|menor|más|menos) (?:que|de)"
    r"|больше|меньше|大于|小于"
)
# These do so only right after "the answer is", since "she needs at least 5 buses" does answer.
BOUNDS = r"at least|at most|over|under|above|below|up to|between|anything but|close to|[<>≤≥]"
CONDITIONS = r"if|had|otherwise|suppose|supposing|unless|without"
SCALES = {
    "dozen": 12,
    "hundred": 10**2,
    **dict.fromkeys(("thousand", "tausend", "mille", "тысяч[аи]?", "千"), 10**3),
    **dict.fromkeys(("万", "萬"), 10**4),
    "lakh": 10**5,
    **dict.fromkeys(("million(?:en)?", "millones", "milhões", "milioni", "миллион(?:а|ов)?", "млн"), 10**6),
    "crore": 10**7,
    **dict.fromkeys(("亿", "億"), 10**8),
    **dict.fromkeys(("billion", "milliard(?:en?)?", "миллиард(?:а|ов)?", "млрд"), 10**9),
    "trillion": 10**12,
}
PARTS = {"a half": "1/2", "one half": "1/2", "a third": "1/3", "a quarter": "1/4", "three quarters": "3/4"}
# What stands around a final answer, and is read as a box.
WRAPPERS = (
    (r"<(?:final[_ ]?answer|final|result)>", r"</(?:final[_ ]?answer|final|result)>"),
    (r"<\|begin_of_box\|>", r"<\|end_of_box\|>"),
)
BOXES = r"boxed|fbox|framebox|Aboxed"
NUMBER_WORD_LANGUAGES = ("en", "de", "fr", "es", "pt", "it", "nl")
