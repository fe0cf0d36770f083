<FindBugsFilter>
  <!-- Sharing a client, a pool or a caller's own value is what these classes are for. -->
  <Match>
    <Bug pattern="EI_EXPOSE_REP,EI_EXPOSE_REP2"/>
  </Match>
  <!-- Jackson's and Spring's base classes are Serializable, and nothing serialises these. -->
  <Match>
    <Class name="~.*(CheckingWriter|IdempotentPostProcessor)"/>
    <Bug pattern="SE_TRANSIENT_FIELD_NOT_RESTORED"/>
  </Match>
</FindBugsFilter>
