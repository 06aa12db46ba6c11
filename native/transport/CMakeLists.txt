find_package(Threads REQUIRED)

# The tests build it twice, for two sets of sanitizers.
function(add_transport target)
  set(sources board gpu handshake inbound path peer policy poller regions relay routes
    shared_stream tcp_stream transport verbs wire)
  list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/native/transport/)
  list(TRANSFORM sources APPEND .cpp)
  add_library(${target} STATIC ${sources})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(${target} PUBLIC Threads::Threads rt ${CMAKE_DL_LIBS})
endfunction()

add_transport(transport)
