defmodule Rexla.Doctor.Problems do
  @moduledoc false
  # Gives each thing that went wrong a cause and a remedy. docs/troubleshooting.md lists the causes.

  alias Rexla.Doctor

  @typedoc "An exception, or the text of a wrong result."
  @type error :: Exception.t() | String.t()

  @bug "report this as a bug in Rexla, with the output of `mix rexla.doctor`"

  # Those of the driver and the cards come with the facts.
  @causes %{
    bad_setting: {"a setting is wrong", "correct it in the configuration or the environment"},
    cache_unusable:
      {"compiled code cannot be kept, so each VM compiles it again",
       "set REXLA_DISK_CACHE to a folder that only this user can write to, on a disk with room"},
    client_unavailable:
      {"the client's platform is not usable here", "use a client on :host or :cuda"},
    out_of_memory:
      {"the client has no room for a few small tensors",
       "free memory on its device, or raise its :memory_fraction"},
    wrong_result: {"a kernel gave a wrong result", "do not use this client, and " <> @bug},
    fell_back: {"a kernel could not be used, and a slower one ran in its place", @bug},
    no_answer: {"the card or its driver hangs", "restart the VM, and " <> @bug},
    not_a_gpu: {"the full check needs a GPU", "name a client on :cuda"},
    client_failed: {"a kernel did not run", @bug}
  }

  @doc "Those that the native side found in the driver and in the numbered cards."
  @spec of_machine(map() | nil, [{map(), non_neg_integer()}]) :: [Doctor.problem()]
  def of_machine(driver_problem, cards) do
    all = [
      {driver_problem, "driver"} | for({card, id} <- cards, do: {card.problem, "card #{id}"})
    ]

    for {%{} = problem, subject} <- all,
        do: Map.merge(problem, %{subject: subject, cause: String.to_atom(problem.cause)})
  end

  @spec of_cache(map() | nil, {String.t(), pos_integer()} | nil) :: [Doctor.problem()]
  def of_cache(%{problem: detail}, {folder, _}) when is_binary(detail),
    do: [problem(:cache_unusable, "cache", "#{folder}: #{detail}")]

  def of_cache(_cache, _settings), do: []

  @doc "An error that one of the problems already `found` accounts for is not told twice."
  @spec of_errors([{String.t(), error()}], [Doctor.problem()]) :: [Doctor.problem()]
  def of_errors(errors, found) do
    for {subject, error} <- Enum.uniq_by(errors, &elem(&1, 1)),
        not Enum.any?(found, &String.contains?(detail(error), &1.remedy)),
        do: problem(cause(error), subject, detail(error))
  end

  @spec detail(error()) :: String.t()
  def detail(error), do: if(is_binary(error), do: error, else: Exception.message(error))

  @spec cause(error()) :: atom()
  def cause(%ArgumentError{}), do: :bad_setting
  def cause(%Rexla.OutOfMemoryError{}), do: :out_of_memory
  def cause(%Rexla.Error{reason: :unavailable}), do: :client_unavailable
  def cause(%Rexla.Error{}), do: :client_failed
  def cause(detail) when is_binary(detail), do: :wrong_result

  @spec problem(atom(), String.t(), String.t()) :: Doctor.problem()
  def problem(cause, subject, detail) do
    {message, remedy} = Map.fetch!(@causes, cause)
    %{cause: cause, subject: subject, message: message, detail: detail, remedy: remedy}
  end
end
