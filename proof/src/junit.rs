//! Reports in the JUnit XML that CI servers read.

use std::fs::{self, File};
use std::path::Path;

use opsel_ops::Result;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use crate::file::{error_in, write_whole};

/// One line of a JUnit report.
#[derive(Clone, Debug)]
pub struct JunitCase(TestCase);

impl JunitCase {
    fn new(class: &str, name: &str, mut status: TestCaseStatus, message: &str) -> Self {
        status.set_message(message);
        let mut case = TestCase::new(name, status);
        case.set_classname(class);
        Self(case)
    }

    /// A pass, or a failure with this message.
    pub(crate) fn checked(class: &str, name: &str, failure: Option<&str>) -> Self {
        match failure {
            None => Self::new(class, name, TestCaseStatus::success(), ""),
            Some(message) => Self::new(class, name, TestCaseStatus::non_success(NonSuccessKind::Failure), message),
        }
    }

    pub(crate) fn skipped(class: &str, name: &str, reason: &str) -> Self {
        Self::new(class, name, TestCaseStatus::skipped(), reason)
    }

    /// Its name and message, unless it passed or was skipped.
    pub(crate) fn failure(&self) -> Option<(String, String)> {
        let TestCaseStatus::NonSuccess { message, .. } = &self.0.status else { return None };
        Some((self.0.name.as_str().to_owned(), message.as_deref().unwrap_or_default().to_owned()))
    }

    /// A check that could not run, or that checked nothing. It is an error, since servers show a skip as green.
    pub fn not_run(name: &str, reason: &str) -> Self {
        Self::new("opsel", name, TestCaseStatus::non_success(NonSuccessKind::Error), reason)
    }
}

/// Writes one suite of `cases` to `path`, whole. When that fails, no earlier report stays there.
pub fn write_junit(path: &Path, suite: &str, cases: Vec<JunitCase>) -> Result<()> {
    let (mut report, mut suite) = (Report::new("opsel"), TestSuite::new(suite));
    suite.add_test_cases(cases.into_iter().map(|case| case.0));
    report.add_test_suite(suite);
    // XML cannot hold these two, and the library takes out only the control characters.
    let xml = report.to_string().map_err(|error| error_in(path, error))?.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    write_whole(path, xml.as_bytes()).inspect_err(|_| discard(path))
}

/// Neither way needs room on the disk, and the second needs no right to change the folder.
fn discard(path: &Path) {
    if path.is_file() && (path.is_symlink() || fs::remove_file(path).is_err()) {
        let _ = File::create(path);
    }
}
