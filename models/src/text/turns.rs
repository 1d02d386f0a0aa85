//! The tokens that end a turn, which checkpoints often fail to name as EOS.

/// Those at which llama.cpp stops.
const ENDS: [&str; 24] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
];

/// Whether `<|end|>` closes one of the several messages that make a turn, as in GPT-OSS.
pub(crate) fn has_channels(has: impl Fn(&str) -> bool) -> bool {
    (has("<|call|>") || has("<|calls|>")) && (has("<|return|>") || has("<|flush|>"))
}

/// Whether `</s>` is the tag of HTML, as in Gemma-4.
pub(crate) fn has_html(has: impl Fn(&str) -> bool) -> bool {
    has("<|tool_response>")
}

/// The ends of a turn in a vocabulary that `has` these tokens.
pub(crate) fn ends(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
    let ends = |token: &&str| match *token {
        "<|end|>" => !has_channels(&has),
        "</s>" => !has_html(&has),
        _ => true,
    };
    ENDS.into_iter().filter(|token| has(token)).filter(ends).collect()
}
