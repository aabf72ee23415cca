"""The names under which a table's header may give a language."""

import re

# ISO 639-1; then ISO 639-2, the English name, and the language's own. The commonest have
# their names in other languages too.
_NAMES = """
af afr afrikaans; am amh amharic; ar ara arabic العربية; bg bul bulgarian български;
bn ben bengali বাংলা; ca cat catalan català; cs ces cze czech čeština; cy cym welsh cymraeg;
da dan danish dansk; de deu ger german deutsch; el ell gre greek ελληνικά; en eng english;
es spa spanish español; et est estonian eesti; eu eus basque euskara; fa fas persian farsi فارسی;
fi fin finnish suomi; fr fra fre french français; ga gle irish gaeilge; gu guj gujarati;
he heb hebrew עברית; hi hin hindi हिन्दी; hr hrv croatian hrvatski; hu hun hungarian magyar;
id ind indonesian; is isl icelandic íslenska; it ita italian italiano; ja jpn japanese 日本語;
kk kaz kazakh; ko kor korean 한국어; la lat latin; lt lit lithuanian lietuvių;
lv lav latvian latviešu; ms msa malay melayu; ne nep nepali; nl nld dut dutch nederlands;
no nor norwegian norsk; pl pol polish polski; pt por portuguese português;
ro ron romanian română; ru rus russian русский; sk slk slovak slovenčina;
sl slv slovenian slovene slovenščina; sr srp serbian српски; sv swe swedish svenska;
sw swa swahili kiswahili; ta tam tamil தமிழ்; te tel telugu; th tha thai ไทย; tl tgl tagalog;
tr tur turkish türkçe; uk ukr ukrainian українська; ur urd urdu اردو; vi vie vietnamese;
zh zho cmn chinese mandarin 中文;
en englisch anglais inglés inglês inglese engels angielski английский 英文 英语 英語 영어;
de allemand alemán alemão tedesco duits немецкий; es spanisch espagnol spagnolo espanhol;
fr französisch francés francês francese frans французский
"""
_CODES = {name: names[0] for names in map(str.split, _NAMES.split(";")) for name in names}
_NAME = re.compile(
    r"(?:(?:text|sentence|source|target|translation)(?:[ _.-]| ?\())?(?P<name>[^\s_()-]+)"
    r"(?:[ _.-](?:text|(?:words/)?sentences?|translation)|[_-][a-z]{2,4}| ?\([\w -]+\))?\)?"
)


def language_code(name: str) -> str | None:
    """`de` for de, DE, deu, German, Deutsch, de-AT, text_de or "German sentence"."""
    found = _NAME.fullmatch(name.strip().casefold())
    return _CODES.get(found["name"]) if found else None
