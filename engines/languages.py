"""Language codes and their English names."""

import re

from engines.errors import InputError

_TABLE = """
af afrikaans, am amharic, ar arabic, as assamese, az azerbaijani, ba bashkir, be belarusian, bg bulgarian,
bn bengali, bo tibetan, br breton, bs bosnian, ca catalan, cs czech, cy welsh, da danish, de german, el greek,
en english, es spanish, et estonian, eu basque, fa persian, fi finnish, fo faroese, fr french, gl galician,
gu gujarati, ha hausa, haw hawaiian, he hebrew, hi hindi, hr croatian, ht haitian creole, hu hungarian,
hy armenian, id indonesian, is icelandic, it italian, ja japanese, jw javanese, ka georgian, kk kazakh,
km khmer, kn kannada, ko korean, la latin, lb luxembourgish, ln lingala, lo lao, lt lithuanian, lv latvian,
mg malagasy, mi maori, mk macedonian, ml malayalam, mn mongolian, mr marathi, ms malay, mt maltese,
my myanmar, ne nepali, nl dutch, nn nynorsk, no norwegian, oc occitan, pa punjabi, pl polish, ps pashto,
pt portuguese, ro romanian, ru russian, sa sanskrit, sd sindhi, si sinhala, sk slovak, sl slovenian, sn shona,
so somali, sq albanian, sr serbian, su sundanese, sv swedish, sw swahili, ta tamil, te telugu, tg tajik,
th thai, tk turkmen, tl tagalog, tr turkish, tt tatar, uk ukrainian, ur urdu, uz uzbek, vi vietnamese,
yi yiddish, yo yoruba, yue cantonese, zh chinese"""

NAMES: dict[str, str] = dict(re.findall(r"(\w+) ([\w ]+)", _TABLE))

_CODES = (
    {code: code for code in NAMES}
    | {name: code for code, name in NAMES.items()}
    | {"cmn": "zh", "fil": "tl", "iw": "he", "jv": "jw", "nb": "no"}
    | {"burmese": "my", "farsi": "fa", "filipino": "tl", "flemish": "nl", "mandarin": "zh"}
)


def language_code(typed: str, param: str = "language") -> str:
    """The code for a language as people type it: `en`, `EN`, `en-US`, `en_GB` or `English`."""
    key = re.split("[-_]", typed.strip().lower().replace("zh-yue", "yue"))[0]
    if key not in _CODES:
        raise InputError(f"Unknown language {typed!r}. Give an ISO 639-1 code, such as 'en'.", param)
    return _CODES[key]
