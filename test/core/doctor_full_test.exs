Code.require_file("compat/machine.exs", __DIR__)

defmodule Rexla.DoctorFullTest do
  use ExUnit.Case, async: true
  alias Rexla.Doctor

  @tag :cuda
  test "checks the families that are named, measures, and tells its progress" do
    {:ok, device} = StringIO.open("")
    report = Doctor.full_report(only: [:scan, :bundle], quick: true, progress: device)

    assert %{ok: true, problems: [], full: %{families: [bundle, scan]} = full} = report
    assert %{name: :bundle, status: :passed, cases: 4, kernels: ["rexla_bundle"]} = bundle
    assert %{name: :scan, status: :passed, failures: []} = scan
    assert Enum.all?(full.measurements, &(is_float(&1.value) and &1.value > 0))
    assert %{"full" => %{"families" => [_, _]}} = report |> JSON.encode!() |> JSON.decode!()

    assert StringIO.flush(device) =~
             ~r"^\[1/12\] bundle: passed 4 cases\n.*\[12/12\] launch and read: [\d.]+ us\n$"s

    for part <- [
          "bundle: passed 4",
          "copy on the card",
          "GEMM f16",
          "attention",
          "passed the full"
        ],
        do: assert(Doctor.format(report) =~ part)
  end

  test "needs a client on a GPU" do
    assert %{ok: false, full: nil, problems: problems} = Doctor.full_report(client: :host)
    assert Enum.any?(problems, &(&1.cause == :not_a_gpu))
  end

  test "refuses a wrong option" do
    for {opts, message} <- [
          {[only: [:sorting]], ~r/:only to be .*:sort, :top_k.*got: \[:sorting\]/},
          {[only: :sort], ~r/:only to be a list/},
          {[only: []], ~r/:only to be a list/},
          {[progress: :nope], ~r/:progress to be an IO device/},
          {[quick: 1], ~r/:quick to be a boolean/},
          {[timeout: -1], ~r/:timeout to be milliseconds/},
          {[fast: true], ~r/unknown keys \[:fast\]/}
        ] do
      assert_raise ArgumentError, message, fn -> Doctor.full_report(opts) end
    end
  end

  test "takes paths, the host, the user and a card's identifier out of the driver's texts" do
    {:ok, host} = :inet.gethostname()
    user = Path.basename(System.user_home!())
    report = %{Doctor.report(client: :host) | cache: %{folder: "my cache"}}
    redact = Doctor.Redact.filter(report)

    for {text, redacted} <- [
          {"/home/Ann Lee/my libs/libcuda.so.1: invalid ELF header",
           "[path]: invalid ELF header"},
          {~S"cannot open C:\Users\ann\nvcuda.dll: denied", "cannot open [path]: denied"},
          {"my cache: full", "[path]: full"},
          {"#{user} on #{host} has GPU-8932f937-d72c", "[user] on [host] has [card]"},
          {"element 3 is -1.5 (2 of 9 numbers differ)",
           "element 3 is -1.5 (2 of 9 numbers differ)"}
        ] do
      assert redact.(text) == redacted
    end
  end

  @tag :mix
  test "with no card the task says why and exits with 1" do
    env = [{"MIX_ENV", "test"}, {"LD_LIBRARY_PATH", nil}, {"CUDA_VISIBLE_DEVICES", "-1"}]
    assert {text, 1} = System.cmd("mix", ~w(rexla.doctor --full), env: env)
    assert text =~ ~r/no NVIDIA driver is installed|no card is visible/
  end
end

defmodule Rexla.DoctorFullMachinesTest do
  use Rexla.Machine

  defp full_report(machine, opts) do
    opts = Keyword.merge([quick: true, progress: false], opts)
    on(machine, do: Rexla.Doctor.full_report(opts))
  end

  defp statuses(report), do: for(family <- report.full.families, do: family.status)

  test "a wrong result stops nothing else, and the report names no path", %{folder: folder} do
    cache = Path.join(folder, "private cache")
    machine = boot(folder, REXLA_SIM_REWRITE: "add.rn.f64=>sub.rn.f64", REXLA_DISK_CACHE: cache)
    report = full_report(machine, only: [:bundle, :top_k])

    assert %{ok: false, problems: [%{cause: :wrong_result, subject: "bundle"} = wrong]} = report
    assert wrong.detail =~ ~r/^\(f64\[\], f64\[5003\].*`%y1 = add %x1, %t1`: element \d+ is/
    assert [%{cases: 4, failures: [_]}, %{status: :passed}] = report.full.families
    assert Enum.all?(report.full.measurements, & &1.value)

    text = Rexla.Doctor.format(report)
    assert text =~ "bundle: FAILED" and text =~ "did not pass the full check"
    refute String.replace(text <> JSON.encode!(report), ["B/s", "FLOP/s"], "") =~ ~r"/|private"
  end

  test "a kernel that falls back is a finding", %{folder: folder} do
    machine = boot(folder, REXLA_SIM_REFUSE: "wgmma")
    report = full_report(machine, only: [:split_k_wgmma])
    assert %{ok: false, problems: [%{cause: :fell_back, detail: detail}]} = report
    assert detail =~ "wgmma"
  end

  test "a lost card still gives the report so far", %{folder: folder} do
    machine = boot(folder, REXLA_SIM_REWRITE: "red.shared.add.u32=>trap; red.shared.add.u32")
    report = full_report(machine, only: [:bundle, :top_k, :scan])

    assert statuses(report) == [:passed, :failed, :not_run]
    assert %{ok: false, problems: [%{subject: "top_k", detail: detail} | _]} = report
    assert detail =~ ~r/^\(f32\[2,8201\]\): .*the GPU is lost/
    assert Enum.all?(report.full.measurements, &(&1.value == nil))
  end

  test "so does a step that outlasts the timeout", %{folder: folder} do
    machine = boot(folder)
    report = full_report(machine, only: [:sort, :scan], timeout: 0)
    assert statuses(report) == [:failed, :not_run]
    assert %{ok: false, problems: [%{cause: :no_answer, subject: "sort"}]} = report
  end

  test "a mistyped setting is named as that", %{folder: folder} do
    report = full_report(boot(folder, REXLA_CUDA_MATMUL: "WGMMA"), only: [:sort])
    assert %{ok: false, full: nil, problems: [%{cause: :bad_setting, detail: detail}]} = report
    assert detail =~ "REXLA_CUDA_MATMUL must be"
  end

  test "a family that the card lacks is no failure", %{folder: folder} do
    report = full_report(boot(folder, REXLA_SIM_PROFILE: "m2000"), only: [:gemm_mma])
    assert {report.ok, statuses(report)} == {true, [:absent]}
  end

  @tag :mix
  test "the task exits with 0 on a sound card, and with 1 on a difference" do
    doctor = fn rewrite ->
      env = [{"MIX_ENV", "test"}, {"REXLA_SIM_REWRITE", rewrite}, {"REXLA_SIM_DUMP", nil}]
      args = ~w(rexla.doctor --full --quick --only bundle)
      System.cmd("mix", args, env: env, stderr_to_stdout: true)
    end

    assert {text, 0} = doctor.(nil)
    assert text =~ "[1/11] bundle: passed"
    assert {text, 1} = doctor.("add.rn.f64=>sub.rn.f64")
    assert text =~ "bundle: a kernel gave a wrong result"
  end
end
