# What Rexla must say and do with a real driver and no card: mix run scripts/lib/no_card.exs RELEASE CAUSE

import ExUnit.Assertions

[release, cause] = System.argv()
remedy = %{"no_card" => "check that `nvidia-smi` shows one", "hidden_cards" => "unset it"}[cause]

assert %{ok: true, client: :host, cards: [], problems: [problem]} = report = Rexla.Doctor.report()
assert %{release: ^release, cuda: "1" <> _} = report.driver
assert {"#{problem.cause}", problem.subject} == {cause, "driver"}
assert problem.detail == "cuInit failed with CUDA error 100 (CUDA_ERROR_NO_DEVICE)"
assert problem.remedy =~ remedy

assert %{ok: false, client: :cuda, problems: [^problem]} = full = Rexla.Doctor.full_report()
refute inspect(full, limit: :infinity) =~ Path.dirname(report.driver.library)

IO.puts("With driver #{release} the doctor says: #{problem.message}.")
