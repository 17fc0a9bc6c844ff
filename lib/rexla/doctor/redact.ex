defmodule Rexla.Doctor.Redact do
  @moduledoc false
  # Takes out of a report what would identify the machine or its user.
  #
  # Only text that comes from outside Rexla is changed. A user may be called `nvidia`, and the
  # remedies must still name `nvidia-smi`.

  alias Rexla.Doctor

  # From a word with a slash in it to the last such word before a colon, as folders may have spaces.
  @path ~S{[^\s"'`(=]*[/\\](?:[^:\n"]*[/\\])?[^\s:,;"'`)]*}
  @card_uuid ~S"\b(?:GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]*"

  @path_variables ~w(LD_LIBRARY_PATH REXLA_DUMP)

  @spec report(Doctor.report()) :: Doctor.report()
  def report(report) do
    text = filter(report)

    %{
      report
      | driver: report.driver && %{report.driver | library: nil},
        cache: report.cache && %{report.cache | folder: "[path]"},
        clients: Enum.map(report.clients, &%{&1 | error: &1.error && text.(&1.error)}),
        problems: Enum.map(report.problems, &%{&1 | detail: text.(&1.detail)}),
        environment: Map.new(report.environment, &variable(&1, text)),
        full: report.full && %{report.full | families: families(report.full.families, text)}
    }
  end

  @doc "A function that does the same to any text from the machine of `report`."
  @spec filter(Doctor.report()) :: (String.t() -> String.t())
  def filter(report) do
    secrets = secrets(report)
    &text(&1, secrets)
  end

  defp families(families, text),
    do: Enum.map(families, &%{&1 | failures: Enum.map(&1.failures, text)})

  defp variable({name, _}, _text) when name in @path_variables, do: {name, "[path]"}
  defp variable({"REXLA_DISK_CACHE" = name, value}, _) when value != "off", do: {name, "[path]"}
  defp variable({name, value}, text), do: {name, text.(value)}

  defp text(text, secrets) do
    Enum.reduce(secrets, String.replace_invalid(text), fn {pattern, mark}, text ->
      Regex.replace(pattern, text, mark)
    end)
  end

  # Known folders come first: the pattern alone would miss a relative one, or the end of `/a/b c`.
  defp secrets(report) do
    {:ok, host} = :inet.gethostname()
    home = System.user_home()
    folders = [report.cache[:folder], report.environment["REXLA_DUMP"], home]
    folders = folders ++ String.split(report.environment["LD_LIBRARY_PATH"] || "", ":")

    users =
      Enum.map(~w(USER LOGNAME USERNAME), &System.get_env/1) ++ [home && Path.basename(home)]

    words(folders, "[path]") ++
      [{Regex.compile!(@path), "[path]"}, {Regex.compile!(@card_uuid), "[card]"}] ++
      words([to_string(host)], "[host]") ++ words(users, "[user]")
  end

  defp words(words, mark) do
    words = Enum.filter(words, &(is_binary(&1) and &1 =~ ~r/\w/))

    for word <- Enum.sort_by(Enum.uniq(words), &(-byte_size(&1))),
        do: {Regex.compile!("(?<![\\w\\[])#{Regex.escape(word)}(?!\\w)"), mark}
  end
end
