defmodule Rexla.Doctor.Text do
  @moduledoc false
  # A report as text: the facts, then each problem with its remedy, then the verdict.

  alias Rexla.{Doctor, Format}

  @spec format(Doctor.report()) :: String.t()
  def format(report) do
    table =
      Enum.map_join(facts(report), "\n", fn {label, text, _ok} ->
        String.pad_trailing(label, 10) <> text
      end)

    Enum.join([table | Enum.map(report.problems, &problem/1)] ++ [verdict(report)], "\n\n")
  end

  @doc "Each fact's label, its text, and whether it passed if it was put to a test."
  @spec facts(Doctor.report()) :: [{String.t(), String.t(), boolean() | nil}]
  def facts(report) do
    machine =
      [{"Rexla", report.version}, {"CPU", cpu(report.cpu)}, {"Driver", driver(report.driver)}] ++
        for(card <- report.cards, do: {"Card #{card.id}", card(card)}) ++
        if(report.cards == [], do: [], else: [{"Cache", cache(report.cache)}])

    for({label, text} <- machine, do: {label, text, nil}) ++
      for(client <- report.clients, do: {"Client", client(client), client.ok}) ++
      for(
        {name, value} <- Enum.sort(report.environment),
        do: {"Variable", "#{name}=#{value}", nil}
      ) ++ full(report.full)
  end

  @spec outcome(Doctor.family()) :: String.t()
  def outcome(%{status: :passed, cases: cases}), do: "passed #{Format.plural(cases, "case")}"
  def outcome(%{status: :failed}), do: "FAILED"
  def outcome(%{status: :absent}), do: "not used with this card and these settings"
  def outcome(%{status: :not_run}), do: "not run"

  @spec figure(%{:value => float() | nil, :unit => String.t(), atom() => term()}) :: String.t()
  def figure(%{value: nil}), do: "not measured"
  def figure(%{value: value, unit: unit}), do: "#{Format.rate(value)} #{unit}"

  @spec verdict(Doctor.report()) :: String.t()
  def verdict(%{client: nil}), do: "Rexla has no client to run on."

  def verdict(%{full: %{}, ok: ok, client: name}),
    do: "The client #{inspect(name)} #{if ok, do: "passed", else: "did not pass"} the full check."

  def verdict(%{ok: true, client: name}), do: "The client #{inspect(name)} works."
  def verdict(%{ok: false, client: name}), do: "The client #{inspect(name)} does not work."

  defp full(nil), do: []

  defp full(full) do
    cases = Format.plural(Enum.sum_by(full.families, & &1.cases), "case")
    quick = if full.quick, do: ", quick: the figures mean nothing", else: ""
    passed = %{passed: true, failed: false}

    [{"Full", "#{cases} in #{full.seconds} s#{quick}", nil}] ++
      for(it <- full.families, do: {"Kernels", "#{it.name}: #{outcome(it)}", passed[it.status]}) ++
      for(it <- full.measurements, do: {"Speed", "#{it.name}: #{figure(it)}", nil})
  end

  defp cpu(cpu), do: "#{cpu.simd} (of #{Enum.join(cpu.simd_levels, ", ")})"

  defp driver(nil), do: "none"

  defp driver(driver) do
    known([
      driver.release,
      driver.cuda && "CUDA #{driver.cuda}",
      driver.kernel_module && "kernel module #{driver.kernel_module}",
      driver.library
    ])
  end

  defp card(card) do
    known([
      card.name,
      card.capability && "capability #{card.capability}",
      card.total_bytes && Format.bytes(card.total_bytes),
      card.free_bytes && "#{Format.bytes(card.free_bytes)} free",
      card.ptx_target && "PTX up to #{card.ptx_version} for #{card.ptx_target}"
    ])
  end

  defp cache(nil), do: "off"

  defp cache(cache) do
    "#{cache.folder}, #{cache.entries} entries, " <>
      "#{Format.bytes(cache.bytes)} of #{Format.bytes(cache.max_bytes)}"
  end

  defp client(client) do
    outcome = if client.ok, do: "passed #{length(client.passed)} checks", else: "FAILED"

    "#{inspect(client.name)} #{outcome}" <>
      if(client.device, do: " on #{client.device}", else: "")
  end

  defp problem(problem) do
    detail = String.replace(problem.detail, "\n", "\n          ")
    "#{problem.subject}: #{problem.message}\n  Found:  #{detail}\n  Remedy: #{problem.remedy}"
  end

  defp known(parts), do: with("" <- parts |> Enum.filter(& &1) |> Enum.join(", "), do: "unknown")
end
