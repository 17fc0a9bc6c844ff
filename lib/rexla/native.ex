defmodule Rexla.Native do
  @moduledoc false
  # The NIFs. Each returns `{:ok, value}` or `{:error, reason}`, which `ok!/1` unwraps.
  #
  # Those that can be either quick or slow come in a form for each kind of scheduler. The plain
  # form does the work only if it is brief, and else answers with the scheduler that it needs.
  #
  # A library cannot be loaded again over itself, and purging its module would orphan every buffer
  # and client. So the NIFs belong to `:rexla_nif`, which this module makes and which is part of no
  # application. Whatever reloads or purges Rexla's modules leaves that one alone.

  @compile {:autoload, false}
  @compile {:no_warn_undefined, :rexla_nif}
  @on_load :load
  @version Mix.Project.config()[:version]

  nifs = [
    log_to: 2,
    host_open: 3,
    host_open_beside: 2,
    diagnose: 1,
    selftest_names: 1,
    selftest_family: 4,
    selftest_measure: 3,
    cuda_count: 0,
    cuda_open: 3,
    client_synchronize: 1,
    client_stop: 1,
    client_cache_size: 1,
    memory_statistics: 1,
    memory_regions: 1,
    memory_reset_peak: 1,
    memory_grant: 3,
    memory_trim: 1,
    memory_forget: 2,
    memory_settle: 0,
    memory_collect_with: 1,
    scalar: 2,
    pack: 2,
    unpack: 3,
    buffer_place: 3,
    buffer_place_dirty: 3,
    buffer_read: 2,
    buffer_read_dirty: 2,
    buffer_deallocate: 1,
    buffer_fate: 1,
    buffer_to_pointer: 2,
    buffer_from_pointer: 3,
    defer: 3,
    deferred_gather: 1,
    deferred_finish: 2,
    deferred_settle: 2,
    compile: 4,
    explain: 2,
    explain_compiled: 1,
    to_ptx: 3,
    mesh_partition: 4,
    mesh_collectives: 1,
    mesh_start: 2,
    profile_start: 0,
    profile_twin: 3,
    profile_read: 1,
    advance: 2,
    advance_dirty_cpu: 2,
    advance_dirty_io: 2,
    advance_apart: 2,
    long_runs: 0,
    abandon: 1
  ]

  @dialyzer {:no_unknown, [load_library: 0] ++ nifs}

  @type result :: {:ok, term()} | {:error, term()}

  for {name, arity} <- nifs do
    args = Macro.generate_arguments(arity, __MODULE__)
    @spec unquote(name)(unquote_splicing(List.duplicate(quote(do: term()), arity))) :: result()
    def unquote(name)(unquote_splicing(args)),
      do: :rexla_nif.unquote(name)(unquote_splicing(args))
  end

  stubs =
    for {name, arity} <- nifs do
      args = Enum.map_join(1..arity//1, ", ", fn _ -> "_" end)
      "#{name}(#{args}) -> erlang:nif_error('#{__MODULE__}':not_loaded())."
    end

  head = [
    "-module(rexla_nif).",
    "-compile([export_all, nowarn_export_all]).",
    "load(Path, Version) -> erlang:load_nif(Path, Version)."
  ]

  forms =
    for text <- head ++ stubs do
      {:ok, tokens, _} = :erl_scan.string(to_charlist(text))
      {:ok, form} = :erl_parse.parse_form(tokens)
      form
    end

  {:ok, :rexla_nif, bytecode} = :compile.forms(forms, [:deterministic])
  @bytecode bytecode
  @loaded {:loaded, @version, :erlang.md5(bytecode)}

  @spec ok!(result()) :: term()
  def ok!({:ok, value}), do: value
  def ok!({:error, reason}), do: raise(exception(reason))

  @spec exception(term()) :: Exception.t()
  def exception({:invalid, message}), do: ArgumentError.exception(message)

  def exception({:out_of_memory, message, details}),
    do: Rexla.OutOfMemoryError.exception([message: message] ++ Map.to_list(details))

  def exception({reason, message}), do: Rexla.Error.exception(reason: reason, message: message)

  # If this failed, the VM would only say that the module is not available. So the module loads
  # without its library, and then each NIF raises with the reason.
  defp load do
    if :erlang.module_loaded(:rexla_nif) and :persistent_term.get(__MODULE__, nil) == @loaded,
      do: :ok,
      else: load_library()
  end

  defp load_library do
    path = :rexla |> :code.priv_dir() |> :filename.join(~c"librexla_nif")
    Enum.each([:purge, :delete, :purge], &apply(:code, &1, [:rexla_nif]))
    {:module, _} = :code.load_binary(:rexla_nif, ~c"", @bytecode)

    case :rexla_nif.load(path, @version) do
      :ok -> :persistent_term.put(__MODULE__, @loaded)
      {:error, failure} -> :persistent_term.put(__MODULE__, {path, failure})
    end

    # What the library of another version had opened is of no use to this one.
    for {key, _} <- :persistent_term.get(),
        is_tuple(key) and key != {} and elem(key, 0) in [Rexla.Client, Rexla.Device],
        do: :persistent_term.erase(key)

    :ok
  end

  @spec not_loaded() :: Exception.t()
  def not_loaded do
    {path, {reason, detail}} =
      with @loaded <- :persistent_term.get(__MODULE__),
           do: {"librexla_nif", {:bad_lib, "it lacks a function"}}

    problem =
      case reason do
        :load -> "was built for another version of Rexla than this code's, #{@version}"
        :bad_lib -> "does not match the code of Rexla #{@version} (#{detail})"
        :load_failed -> "cannot be loaded on this system (#{detail})"
      end

    exception(
      {:unavailable,
       "Rexla's native library, #{path}, #{problem}. Run `mix deps.compile rexla --force`. " <>
         "Build a release again, on the kind of system that it runs on."}
    )
  end
end
