defmodule Rexla.Doctor.Full do
  @moduledoc false
  # Takes a card through the families and measurements of `native/selftest`, one native call each.
  #
  # The calls run in a worker, since a card that hangs never returns from one. After that, or once
  # the card is lost, the remaining steps are marked as not run.

  alias Rexla.{Doctor, Format, Native, Options}
  alias Rexla.Doctor.{Problems, Text}

  @type settings :: %{
          client: atom(),
          only: [atom()] | nil,
          quick: boolean(),
          progress: IO.device() | false,
          timeout: timeout()
        }

  # A card that gets everything wrong must still give a report that someone would read.
  @listed_failures 3

  @doc "Checks the options, and gives `:only` as the families to run, in their order."
  @spec settings!(map()) :: settings()
  def settings!(%{only: only, quick: quick, progress: progress, timeout: timeout} = settings) do
    {names, _measurements} = Native.ok!(Native.selftest_names(true))
    all = Enum.map(names, &String.to_atom/1)
    only = only || all

    listed = Enum.map_join(all, ", ", &inspect/1)
    if not some_of?(only, all), do: Options.refuse!(only, :only, "a list of some of #{listed}")

    if not is_boolean(quick), do: Options.refuse!(quick, :quick, "a boolean")

    if progress != false and not device?(progress),
      do: Options.refuse!(progress, :progress, "an IO device or false")

    if timeout != :infinity and timeout not in 0..0xFFFFFFFF,
      do: Options.refuse!(timeout, :timeout, "milliseconds or :infinity")

    %{settings | only: Enum.filter(all, &(&1 in only))}
  end

  defp some_of?(list, all), do: match?([_ | _], list) and Enum.all?(list, &(&1 in all))

  defp device?(name) when name in [:stdio, :stderr, :standard_io], do: true
  defp device?(device), do: is_pid(device) or (is_atom(device) and Process.whereis(device) != nil)

  @doc "A process of its own takes the worker's messages, which may come after a timeout."
  @spec run(non_neg_integer(), settings(), (String.t() -> String.t())) ::
          {Doctor.full(), [Doctor.problem()]}
  def run(card, settings, redact) do
    settings = Map.merge(settings, %{card: card, redact: redact})
    fn -> steps(settings) end |> Task.async() |> Task.await(:infinity)
  end

  defp steps(settings) do
    {_families, measurements} = Native.ok!(Native.selftest_names(settings.quick))
    steps = settings.only ++ measurements

    {microseconds, {done, _stopped?}} =
      :timer.tc(fn ->
        steps
        |> Enum.with_index(&{&1, "[#{&2 + 1}/#{length(steps)}]"})
        |> Enum.map_reduce(false, &step(&1, &2, settings))
      end)

    {results, problems} = Enum.unzip(done)
    {families, measurements} = Enum.split(results, length(settings.only))

    {%{
       quick: settings.quick,
       seconds: Float.round(microseconds / 1.0e6, 1),
       families: families,
       measurements: measurements
     }, Enum.concat(problems)}
  end

  defp step({step, _count}, true, _settings), do: {{not_run(step), []}, true}

  defp step({{name, _unit} = step, count}, false, settings) do
    say(settings, "#{count} #{name}: ")
    seen = watch(fn -> Native.selftest_measure(settings.card, name, settings.quick) end, settings)
    measurement = %{not_run(step) | value: seen.reply}
    say(settings, Text.figure(measurement) <> "\n")
    {{measurement, problems(name, seen.failures)}, seen.stopped?}
  end

  defp step({name, count}, false, settings) do
    say(settings, "#{count} #{name}: ")
    {%{card: card, quick: quick}, listener} = {settings, self()}
    seen = watch(fn -> Native.selftest_family(card, "#{name}", quick, listener) end, settings)
    %{fallbacks: fallbacks, lost: lost?} = seen.reply || %{fallbacks: [], lost: false}
    failures = seen.failures ++ for(why <- fallbacks, do: {:fell_back, why})

    family = %{
      name: name,
      status: status(seen.cases, failures),
      cases: seen.cases,
      kernels: seen.kernels,
      failures: Enum.map(failures, &elem(&1, 1))
    }

    # The failures too, in case the VM does not live to print the report.
    listed =
      for text <- Format.first(family.failures, @listed_failures), do: settings.redact.(text)

    say(settings, Enum.join([Text.outcome(family) | listed], "\n  ") <> "\n")
    {{family, problems(name, failures)}, lost? or seen.stopped?}
  end

  defp not_run({name, unit}), do: %{name: name, unit: unit, value: nil}
  defp not_run(name), do: %{name: name, status: :not_run, cases: 0, kernels: [], failures: []}

  defp status(0, []), do: :absent
  defp status(_cases, []), do: :passed
  defp status(_cases, _failures), do: :failed

  defp watch(call, settings) do
    seen = %{reply: nil, stopped?: false, cases: 0, case: nil, kernels: [], failures: []}
    listen(Task.async(call), seen, settings.timeout)
  end

  defp listen(%Task{ref: ref} = worker, seen, timeout) do
    receive do
      {^ref, reply} ->
        Task.ignore(worker)
        finish(%{seen | case: nil}, reply)

      event ->
        listen(worker, note(seen, event), timeout)
    after
      timeout ->
        Task.shutdown(worker, :brutal_kill)
        silence = "nothing happened for #{Format.duration(timeout * 1000)}"
        %{fail(seen, :no_answer, silence) | stopped?: true}
    end
  end

  defp finish(seen, {:ok, reply}), do: %{seen | reply: reply}

  defp finish(seen, {:error, _reason} = error) do
    seen = note(seen, error)
    %{seen | stopped?: Enum.any?(seen.failures, &(elem(&1, 1) =~ "the GPU is lost"))}
  end

  defp note(seen, {:compiled, kernels}), do: %{seen | kernels: kernels}
  defp note(seen, {:began, name}), do: %{seen | case: name, cases: seen.cases + 1}
  defp note(seen, {:wrong, difference}), do: fail(seen, :wrong_result, difference)

  defp note(seen, {:error, reason}) do
    exception = Native.exception(reason)
    fail(seen, Problems.cause(exception), Exception.message(exception))
  end

  defp fail(seen, cause, text) do
    text = if seen.case, do: "#{seen.case}: #{text}", else: text
    %{seen | failures: seen.failures ++ [{cause, text}]}
  end

  defp problems(subject, failures) do
    for {cause, texts} <- Enum.sort(Enum.group_by(failures, &elem(&1, 0), &elem(&1, 1))) do
      detail = texts |> Format.first(@listed_failures) |> Enum.join("\n")
      Problems.problem(cause, to_string(subject), detail)
    end
  end

  defp say(%{progress: false}, _text), do: :ok
  defp say(%{progress: device}, text), do: IO.write(device, text)
end
