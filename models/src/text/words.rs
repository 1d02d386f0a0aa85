//! The patterns with which published byte-level tokenizers cut text into words.

const ENDING: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const BLANKS: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";
/// What DeepSeek's first tokenizers take for Chinese and Korean, which is much more.
const DEEPSEEK_ASIAN: &str = "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+";

fn pattern(words: &str, digits: &str, after_signs: &str) -> String {
    format!(r"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*|{BLANKS}")
}

fn words() -> String {
    format!(r"{ENDING}|{LEAD}\p{{L}}+")
}

/// A capital letter starts a new word.
fn cased_words() -> String {
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    format!("{LEAD}{upper}*{lower}+|{LEAD}{upper}+{lower}*")
}

pub(crate) fn llama3() -> String {
    pattern(&words(), "{1,3}", "")
}

pub(crate) fn qwen2() -> String {
    pattern(&words(), "", "")
}

/// Qwen2's, but a combining mark belongs to its word.
pub(crate) fn qwen35() -> String {
    format!(r"{ENDING}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}")
}

pub(crate) fn tekken() -> String {
    pattern(&cased_words(), "", "/")
}

pub(crate) fn gpt4o() -> String {
    pattern(&format!("(?:{}){ENDING}?", cased_words()), "{1,3}", "/")
}

/// GPT-4o's, but that runs of Han characters are words of their own.
pub(crate) fn kimi() -> String {
    let words = cased_words().replace(r"\p{M}]", r"\p{M}&&\P{Han}]");
    pattern(&format!(r"\p{{Han}}+|(?:{words}){ENDING}?"), "{1,3}", "")
}

/// Each of these cuts what the ones before it have left, as do those below.
pub(crate) fn deepseek_coder() -> Vec<String> {
    [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, DIGIT].map(str::to_owned).into()
}

pub(crate) fn deepseek_llm() -> Vec<String> {
    // Its letters are those that have a case, but for these.
    let left_out = "\u{560}-\u{588}\u{10c7}-\u{10ff}\u{1c80}-\u{1c8f}\u{2d00}-\u{2d2f}\u{a790}-\u{ab6f}\
                    \u{10570}-\u{105bf}\u{10d40}-\u{10d8f}\u{16e40}-\u{1dfff}";
    let letters = format!(r"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{left_out}]]+");
    let signs = "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3000}-\u{3002}]+";
    [r"[\r\n]", &letters, signs, r"\s+$", DEEPSEEK_ASIAN, r"\p{N}+"].map(str::to_owned).into()
}

pub(crate) fn deepseek_v3() -> Vec<String> {
    let words = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
    vec![r"\p{N}{1,3}".to_owned(), "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+".to_owned(), format!("{words}|{BLANKS}")]
}

/// Signs first, and digits in threes last. `more_signs` are Falcon's.
pub(crate) fn signs_first(more_signs: &str, numbers: &[&str]) -> Vec<String> {
    let signs = format!(r"[\p{{P}}$+<=>^~|{more_signs}]+");
    [&[&*signs, GPT2], numbers, &["[0-9]{3}"]].concat().into_iter().map(str::to_owned).collect()
}
