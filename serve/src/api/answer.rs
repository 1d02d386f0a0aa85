//! Sorts an assistant's text into reasoning, content and tool calls, as it arrives.

use super::tools::{Call, ToolChoice, Tools};

pub(super) const THINK: [&str; 2] = ["<think>", "</think>"];
pub(super) const CALL: [&str; 2] = ["<tool_call>", "</tool_call>"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Place {
    /// Only here can reasoning begin.
    Start,
    Reasoning,
    Content,
    Call,
    /// The whole answer is one call, with no tags around it.
    BareCall,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Sorted {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

pub(super) struct Answer<'a> {
    tools: &'a Tools,
    place: Place,
    /// Text that may still turn out to be a tag, the blanks before one, or a call.
    held: String,
    /// Blanks are dropped after a tag.
    follows_tag: bool,
    has_content: bool,
    /// A call has come since the last content, so a line break must keep that apart from any more.
    is_interrupted: bool,
}

impl<'a> Answer<'a> {
    pub(super) fn new(tools: &'a Tools, place: Place) -> Self {
        let follows_tag = place == Place::Reasoning;
        Self { tools, place, held: String::new(), follows_tag, has_content: false, is_interrupted: false }
    }

    /// What `text` settles. With `is_last` nothing is held back.
    pub(super) fn push(&mut self, text: &str, is_last: bool) -> Sorted {
        let mut sorted = Sorted::default();
        self.held += text;
        loop {
            if self.follows_tag {
                self.held = self.held.trim_start().to_owned();
                self.follows_tag = self.held.is_empty();
            }
            let known = sorted.content.len();
            let next = match self.place {
                Place::Start => self.start(is_last),
                Place::Reasoning => self.until(THINK[1], is_last, &mut sorted.reasoning).then_some(Place::Content),
                Place::Content if self.tools.choice == ToolChoice::Auto => {
                    self.until(CALL[0], is_last, &mut sorted.content).then_some(Place::Call)
                }
                Place::Content => {
                    sorted.content += &std::mem::take(&mut self.held);
                    None
                }
                Place::Call | Place::BareCall => self.call(is_last, &mut sorted),
            };
            if sorted.content.len() > known {
                self.has_content = true;
                if std::mem::take(&mut self.is_interrupted) {
                    sorted.content.insert(known, '\n');
                }
            }
            match next {
                Some(place) => self.place = place,
                None => return sorted,
            }
        }
    }

    fn start(&mut self, is_last: bool) -> Option<Place> {
        let text = self.held.trim_start();
        if let Some(rest) = text.strip_prefix(THINK[0]) {
            (self.held, self.follows_tag) = (rest.to_owned(), true);
            return Some(Place::Reasoning);
        }
        (is_last || !THINK[0].starts_with(text)).then_some(Place::Content)
    }

    /// Moves text to `shown` as far as it cannot be `tag` or the blanks before it, and says whether the tag came.
    fn until(&mut self, tag: &str, is_last: bool, shown: &mut String) -> bool {
        if let Some((before, after)) = self.held.split_once(tag) {
            *shown += before.trim_end();
            (self.held, self.follows_tag) = (after.to_owned(), tag == THINK[1]);
            return true;
        }
        let begun = (0..tag.len()).rev().find(|&len| self.held.ends_with(&tag[..len])).unwrap_or(0);
        let settled = if is_last { self.held.len() } else { self.held[..self.held.len() - begun].trim_end().len() };
        shown.extend(self.held.drain(..settled));
        false
    }

    /// What is no call is shown as the model wrote it. A string in a call may spell the closing tag.
    fn call(&mut self, is_last: bool, sorted: &mut Sorted) -> Option<Place> {
        let is_unfinished =
            |text: &str| serde_json::from_str::<serde::de::IgnoredAny>(text).is_err_and(|it| it.is_eof());
        let is_in_string =
            |text: &str| text.contains('"') && is_unfinished(text) && !is_unfinished(&format!("{text}\n"));
        let mut tags = self.held.match_indices(CALL[1]).map(|(at, tag)| (at, at + tag.len()));
        let closed = tags.find(|&(at, _)| self.place == Place::Call && !is_in_string(&self.held[..at]));
        let (inside, end) = closed.or(is_last.then_some((self.held.len(), self.held.len())))?;
        let written: String = self.held.drain(..end).collect();
        match self.tools.parse(&written[..inside]) {
            Some(calls) => {
                sorted.calls.extend(calls);
                (self.follows_tag, self.is_interrupted) = (true, self.has_content);
            }
            None if self.place == Place::Call => sorted.content += &format!("{}{written}", CALL[0]),
            None => sorted.content += &written,
        }
        Some(Place::Content)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The same must come of the text whole and a character at a time.
    #[track_caller]
    fn assert_sorts(choice: ToolChoice, place: Place, text: &str, expected: Value) {
        let properties = json!({"zip": {"type": "string"}, "days": {"type": "integer"}});
        let listed = vec![json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
        let tools = Tools { listed, choice, parallel: true };
        for pieces in [vec![text.to_owned()], text.chars().map(String::from).collect()] {
            let (mut answer, mut all) = (Answer::new(&tools, place), Sorted::default());
            for (index, piece) in pieces.iter().enumerate() {
                let sorted = answer.push(piece, index + 1 == pieces.len());
                all.reasoning += &sorted.reasoning;
                all.content += &sorted.content;
                all.calls.extend(sorted.calls);
            }
            let calls = Vec::from_iter(
                all.calls.iter().map(|call| json!([call.name, call.arguments.parse::<Value>().unwrap()])),
            );
            assert_eq!(json!([all.reasoning, all.content, calls]), expected, "in {} pieces", pieces.len());
        }
    }

    #[test]
    fn only_a_think_block_at_the_start_is_reasoning() {
        let sorts = |place, text, expected| assert_sorts(ToolChoice::None, place, text, expected);
        sorts(Place::Start, "\n<think>\né < b\n</think>\n\nYes. ", json!(["é < b", "Yes. ", []]));
        sorts(Place::Reasoning, "a\n</think>b", json!(["a", "b", []]));
        sorts(Place::Start, "<think>cut </thi", json!(["cut </thi", "", []]));
        sorts(Place::Start, " Say <think>a</think>", json!(["", " Say <think>a</think>", []]));
        sorts(Place::Start, " <thi", json!(["", " <thi", []]));
    }

    #[test]
    fn calls_are_read_in_each_form() {
        let sorts = |text, expected| assert_sorts(ToolChoice::Auto, Place::Start, text, expected);
        sorts(
            "<think>a</think>Wait.\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": \"</tool_call>\"}}\n</tool_call>\n\
             <tool_call>{\"name\": \"g\"}</tool_call>\n",
            json!(["a", "Wait.", [["f", {"x": "</tool_call>"}], ["g", {}]]]),
        );
        sorts(r#"<tool_call>[{"name": "f", "arguments": {}}, {"name": "g"}]"#, json!(["", "", [["f", {}], ["g", {}]]]));
        sorts(
            "<tool_call>\n<function=f>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n3\n</parameter>\n\
             </function>\n</tool_call>",
            json!(["", "", [["f", {"zip": "10115", "days": 3}]]]),
        );
        sorts(r#"A <tool_call>{"name": "g"}</tool_call> B"#, json!(["", "A\nB", [["g", {}]]]));
        assert_sorts(ToolChoice::Forced(vec![0]), Place::BareCall, r#"{"name":"f"}"#, json!(["", "", [["f", {}]]]));
    }

    #[test]
    fn what_is_no_call_stays_content() {
        for text in [r#"<tool_call>{"name": "f"</tool_call> so"#, r#"<tool_call>{"name": "#, "a <tool_", "a \n"] {
            assert_sorts(ToolChoice::Auto, Place::Start, text, json!(["", text, []]));
        }
        let call = r#"<tool_call>{"name": "f"}</tool_call>"#;
        assert_sorts(ToolChoice::None, Place::Start, call, json!(["", call, []]));
    }
}
