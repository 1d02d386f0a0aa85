//! How a model on the hub is named.

/// `owner/name`, then optionally `@revision`, then optionally `:file`.
#[derive(Debug, PartialEq)]
pub(crate) struct ModelId<'a> {
    pub repository: &'a str,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
    pub file: Option<&'a str>,
}

impl<'a> ModelId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, file) = text.split_once(':').map_or((text, None), |(rest, file)| (rest, Some(file)));
        let (repository, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let (owner, name) = repository.split_once('/')?;
        let valid = is_name(owner) && is_name(name) && stays_inside(revision) && file.is_none_or(stays_inside);
        valid.then_some(Self { repository, revision, file })
    }
}

fn is_name(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && part.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
}

/// A revision and a file each become a path in the cache.
fn stays_inside(path: &str) -> bool {
    !path.contains('\\') && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_may_have_a_revision_and_a_file() {
        let parts = |text| ModelId::parse(text).map(|id| (id.repository, id.revision, id.file)).unwrap();
        assert_eq!(parts("HuggingFaceTB/SmolLM2-135M"), ("HuggingFaceTB/SmolLM2-135M", "main", None));
        assert_eq!(parts("a/b@refs/pr/3"), ("a/b", "refs/pr/3", None));
        assert_eq!(parts("a/b:Q4/m@2.gguf"), ("a/b", "main", Some("Q4/m@2.gguf")));
        assert_eq!(parts("a/b@v1.0:m.gguf"), ("a/b", "v1.0", Some("m.gguf")));
    }

    #[test]
    fn paths_are_not_taken_for_model_ids() {
        let paths = ["model", "./model", "../model", "/models/a", "a/b/c", "a/", "a/..", "~/a", "a b/c"];
        for text in paths.into_iter().chain(["a/b@", "a/b:", "a/b@../c", "a/b:../c.gguf", "a/b:/c.gguf"]) {
            assert_eq!(ModelId::parse(text), None, "{text}");
        }
    }
}
