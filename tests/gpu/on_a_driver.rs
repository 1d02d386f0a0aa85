//! Choosing an adapter, and the gates under the limits of smaller GPUs.

use opsel::ops::{Add, AddArgs, Context, ContextOptions, HostTensor, Shape};
use serde_json::Value;

use super::{assert_refused, opsel};

#[track_caller]
fn report(arguments: &str) -> Value {
    let output = opsel(&format!("{arguments} --device gpu --json")).output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{arguments}: {stderr}{stdout}");
    serde_json::from_str(&stdout).unwrap()
}

#[cfg(target_os = "linux")]
#[test]
fn with_no_driver_it_says_what_to_install() {
    let empty = tempfile::tempdir().unwrap();
    let no_driver = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|name| (name, empty.path()));
    assert_refused(opsel("gate --device gpu").envs(no_driver), 3, "libvulkan1");
}

#[test]
fn an_adapter_is_listed_and_chosen_by_its_number_or_name() {
    let device = report("devices")["devices"][0].take();
    let (name, platform) = (device["runs_on"].as_str().unwrap(), device["platform"].as_str().unwrap());
    assert_eq!(device["adapters"][0], format!("0: {name} ({platform})"));
    for wanted in ["0", &name.split(' ').next().unwrap().to_uppercase()] {
        assert_eq!(report(&format!("devices --device-opt adapter={wanted}"))["devices"][0]["runs_on"], name);
    }
    assert_refused(&mut opsel("gate --device gpu --device-opt adapter=no-such-card"), 3, name);
    if ["llvmpipe", "SwiftShader"].iter().any(|software| name.contains(software)) {
        assert_eq!(platform, "stand-in");
        assert_refused(&mut opsel("gate --device gpu --device-opt adapter=hardware"), 3, "no adapter `hardware`");
    }
}

#[test]
fn weights_caches_and_activations_split_over_bindings_of_a_few_kib() {
    let dispatches = |options: &str| {
        let gate = report(&format!("gate embedded:tiny-odd {options}"));
        assert!(gate["stats"]["replayed_steps"].as_u64() > Some(0));
        gate["stats"]["device_counters"]["dispatches"].as_u64().unwrap()
    };
    let whole = dispatches("");
    assert!(dispatches("--device-opt binding=8192") > 2 * whole);
    assert!(dispatches("--device-opt work=1") > whole, "long work is cut too");
    assert_refused(
        &mut opsel("run fixtures/tiny-mistral --prompt-ids 1 --device gpu --device-opt binding=1024"),
        1,
        "does not fit",
    );
}

#[test]
fn the_gate_passes_without_subgroups() {
    report("gate --device-opt subgroups=false");
}

#[test]
fn a_kernel_that_does_not_compile_is_named_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("prelude.wgsl"), "fn main() { misspelt(); }").unwrap();
    let mut run = opsel("run fixtures/tiny-mistral --prompt-ids 1 --device gpu --device-opt");
    assert_refused(run.arg(format!("kernels={}", folder.path().display())), 1, "fn main() { misspelt(); }");
}

#[test]
fn its_clock_times_the_work_and_not_the_hosts_pauses() {
    let context = Context::open(&ContextOptions::new("gpu")).unwrap();
    let x = context.upload(&HostTensor::from_f32(Shape::new(64, 64), vec![1.0; 4096]).unwrap()).unwrap();
    let (add, pause) = (context.site::<Add>("add").unwrap(), std::time::Duration::from_secs(2));
    let seconds = context.timed(|| {
        add.call(AddArgs::new(&x, &x))?;
        std::thread::sleep(pause);
        add.call(AddArgs::new(&x, &x)).map(drop)
    });
    match seconds.unwrap() {
        Some(seconds) => assert!(seconds > 0.0 && seconds < pause.as_secs_f64(), "{seconds}"),
        // A virtual Mac has no timestamps. Both software drivers do.
        None => assert_eq!(context.info().platform, opsel::ops::Platform::Hardware),
    }
}

/// The layers' silence means something only if a complaint would be heard.
#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs lavapipe and Vulkan's validation layers"]
fn validation_hears_a_complaint_and_refuses_to_run_without_the_layers() {
    let (folder, kernels) = (tempfile::tempdir().unwrap(), format!("{}/providers/gpu/kernels", super::ROOT));
    let conform = || opsel("conform --device gpu --device-opt validate=true --op Matmul --case bf16-n33-k31");
    assert_refused(conform().env("VK_LAYER_PATH", folder.path()), 3, "they are not installed");

    // wgpu accepts a type of cooperative matrix that the driver does not list.
    for file in std::fs::read_dir(kernels).unwrap().map(|entry| entry.unwrap()) {
        let source = std::fs::read_to_string(file.path()).unwrap().replace("f16, ", "f32, ");
        std::fs::write(folder.path().join(file.file_name()), source.replace("= f16(", "= f32(")).unwrap();
    }
    let mut wrong = conform();
    wrong.args(["--disable", "Matmul:gpu", "--device-opt"]).arg(format!("kernels={}", folder.path().display()));
    let output = wrong.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.code() == Some(1) && report.contains("Vulkan's validation layers: "), "{report}");
}
