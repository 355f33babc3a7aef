//! Environment variables mean what they mean to Python's client.

use super::*;

/// Inspects the adapter on the hub with these variables, and with `home` as the user's folder.
fn inspect(desk: &Desk, hub: &MockHub, home: &Folder, variables: &[(&str, &str)]) -> Run {
    let mut command = aimed(desk, &hub.endpoint, "inspect org/adapter");
    command.env("HOME", home.path()).env_remove("XDG_CACHE_HOME");
    Run::of(command.envs(variables.iter().copied()))
}

#[test]
fn the_cache_is_where_python_would_put_it() {
    let cases: [(&[_], _); 6] = [
        (&[("HF_HOME", "~/hf")], "hf/hub"),
        (&[("HF_HOME", "$HOME/${PLACE}"), ("PLACE", "there")], "there/hub"),
        (&[("HF_HUB_CACHE", "~/models")], "models"),
        (&[("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", "~/old")], "old"),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "~/xdg")], "xdg/huggingface/hub"),
        (&[("HF_HOME", ""), ("XDG_CACHE_HOME", "")], ".cache/huggingface/hub"),
    ];
    let (desk, hub) = desk_and_hub();
    for (variables, place) in cases {
        let home = Folder::new();
        inspect(&desk, &hub, &home, variables).says(&[]);
        assert!(home.join(place).join("models--org--adapter/refs/main").exists(), "{place}");
        assert_eq!(desk.names(), ["adapter", "base"]);
    }
}

#[test]
fn the_token_is_found_and_withheld_as_python_would() {
    let (desk, home) = (Desk::new(), Folder::new());
    let [_, (name, mut adapter)] = repos(&desk);
    adapter.token = Some("let-me-in");
    let hub = MockHub::start([(name, adapter)]);
    home.write("hf/token", "let-me-in\n");
    let (given, disable) = (("HF_TOKEN", "let-me-in"), "HF_HUB_DISABLE_IMPLICIT_TOKEN");
    let cases: [(&[_], _); 5] = [
        (&[given, (disable, "1")], false),
        (&[given, (disable, "0")], true),
        (&[("HF_TOKEN", " let-me-in\r\n")], true),
        (&[("HF_TOKEN", ""), ("HF_HOME", "~/hf")], true),
        (&[("HF_TOKEN_PATH", "~/hf/token")], true),
    ];
    for (variables, is_sent) in cases {
        inspect(&desk, &hub, &home, variables).ends(i32::from(!is_sent), &[]);
        let request = hub.gets("revision").pop().unwrap();
        let token = request.headers.get("authorization").map(String::as_str);
        assert_eq!(token, is_sent.then_some("Bearer let-me-in"), "{variables:?}");
    }
}

#[test]
fn the_token_goes_to_no_other_server() {
    let ((desk, hub), home) = (desk_and_hub(), Folder::new());
    let other = MockHub::start(repos(&desk));
    let file = format!("/org/adapter/resolve/{COMMIT}/adapter_model.safetensors");
    let redirect = format!("Location: {}{file}\r\n", other.endpoint);
    hub.spoil(&file, [mock::Mishap::Status(302, redirect)]);
    inspect(&desk, &hub, &home, &[("HF_TOKEN", "let-me-in")]).says(&[]);
    assert!(!other.gets(&file)[0].headers.contains_key("authorization"));
}

#[test]
fn an_empty_variable_does_not_hide_another() {
    let ((desk, hub), home) = (desk_and_hub(), Folder::new());
    inspect(&desk, &hub, &home, &[("HF_HUB_OFFLINE", ""), ("TRANSFORMERS_OFFLINE", "1")])
        .ends(1, &["TRANSFORMERS_OFFLINE is set"]);
    assert_eq!(hub.requests(), 0);
    inspect(&desk, &hub, &home, &[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")])
        .says(&[]);
}

#[test]
fn a_bad_setting_is_named() {
    let ((desk, hub), home) = (desk_and_hub(), Folder::new());
    home.write("file", "");
    for (name, value) in [("HF_ENDPOINT", "hub"), ("HF_TOKEN", "a\nb"), ("HF_HUB_CACHE", "~/file")]
    {
        inspect(&desk, &hub, &home, &[(name, value)]).ends(1, &[name]);
    }
}
