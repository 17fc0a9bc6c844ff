defmodule Rexla.Native do
  @moduledoc false
  # The NIFs. Each returns `{:ok, value}` or `{:error, reason}`, which `ok!/1` unwraps.
  #
  # Those that can be either quick or slow come in a form for each kind of scheduler. The plain
  # form does the work only if it is brief, and else answers with the scheduler that it needs.

  @compile {:autoload, false}
  @on_load :load

  nifs = [
    log_to: 2,
    host_open: 3,
    diagnose: 1,
    cuda_count: 0,
    cuda_open: 3,
    client_synchronize: 1,
    memory_statistics: 1,
    memory_regions: 1,
    memory_reset_peak: 1,
    memory_grant: 3,
    memory_trim: 1,
    memory_forget: 2,
    memory_settle: 0,
    scalar: 2,
    pack: 2,
    unpack: 3,
    buffer_place: 3,
    buffer_place_dirty: 3,
    buffer_read: 2,
    buffer_read_dirty: 2,
    buffer_deallocate: 1,
    buffer_to_pointer: 2,
    buffer_from_pointer: 3,
    compile: 4,
    explain: 2,
    to_ptx: 3,
    profile_start: 1,
    profile_read: 1,
    advance: 2,
    advance_dirty_cpu: 2,
    advance_dirty_io: 2,
    advance_apart: 2,
    abandon: 1
  ]

  @type result :: {:ok, term()} | {:error, term()}

  for {name, arity} <- nifs do
    args = List.duplicate(Macro.var(:_, nil), arity)
    @spec unquote(name)(unquote_splicing(List.duplicate(quote(do: term()), arity))) :: result()
    def unquote(name)(unquote_splicing(args)), do: :erlang.nif_error(:not_loaded)
  end

  @spec ok!(result()) :: term()
  def ok!({:ok, value}), do: value
  def ok!({:error, reason}), do: raise(exception(reason))

  @spec exception(term()) :: Exception.t()
  def exception({:invalid, message}), do: ArgumentError.exception(message)

  def exception({:out_of_memory, message, details}),
    do: Rexla.OutOfMemoryError.exception([message: message] ++ Map.to_list(details))

  def exception({reason, message}), do: Rexla.Error.exception(reason: reason, message: message)

  defp load do
    :rexla |> :code.priv_dir() |> :filename.join(~c"librexla_nif") |> :erlang.load_nif(0)
  end
end
